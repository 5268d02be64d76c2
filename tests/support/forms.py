"""What a user does with the form and the preview."""

import io
import zipfile

import ipywidgets

import nbkit
from nbkit.notebook.preview import Preview
from tests.support.widgets import choose, click, widgets_in


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def captions_of(config):
    return {example.name: example.caption for example in nbkit.read_data(config).examples}


def paste(form, command):
    (box,) = (each for each in widgets_in(form) if "accelerate" in getattr(each, "placeholder", ""))
    box.value = command
    click(form, "Fill in the form")


def open_run(form, name):
    dropdowns = (each for each in widgets_in(form) if isinstance(each, ipywidgets.Dropdown))
    (label,) = (text for each in dropdowns for text in each._options_labels if text.startswith(f"{name} ("))
    choose(form, label)


def card_of(preview, name):
    (card,) = (
        card
        for card in preview._cards
        if card._example and card._example.name == name and card.widget in widgets_in(preview)
    )
    return card.widget


def type_caption(preview, name, text):
    (box,) = (each for each in widgets_in(card_of(preview, name)) if isinstance(each, ipywidgets.Textarea))
    box.value = text


def preview_of(form):
    return Preview(nbkit.read_data(form.config), form.config)
