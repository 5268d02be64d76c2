"""Reading and working widgets from Python, as a browser would."""

import base64
import io
import json
import re
from html import unescape

import ipywidgets
from PIL import Image

from nbkit.notebook import cells, draft, review
from nbkit.notebook.feedback import LABELS


def widgets_in(view, with_hidden=False):
    widget = getattr(view, "widget", view)
    if with_hidden or "nbkit-hidden" not in widget._dom_classes:
        yield widget
        for child in getattr(widget, "children", ()):
            yield from widgets_in(child, with_hidden)


def inputs_of(view):
    """By their labels, but the form's by their settings' names."""
    names = {label: name for name, label in LABELS.items()}
    labelled = (widget for widget in widgets_in(view) if getattr(widget, "description", ""))
    return {names.get(widget.description, widget.description): widget for widget in labelled}


def fill_in(view, **values):
    for name, value in values.items():
        inputs_of(view)[name].value = value


def click(view, label):
    inputs_of(view)[label].click()


def choose(view, label):
    (choice,) = (each for each in widgets_in(view) if label in getattr(each, "_options_labels", ()))
    choice.label = label


def html_of(view):
    return " ".join(widget.value for widget in widgets_in(view) if isinstance(widget, ipywidgets.HTML))


def text_of(view):
    html = view if isinstance(view, str) else html_of(view)
    return unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", "", html.replace("</div>", "\n")))


def beside(form, name):
    """What the form says under a field."""
    entry = inputs_of(form)[name]
    return text_of(
        [box for box in widgets_in(form) if isinstance(box, ipywidgets.VBox) and entry in widgets_in(box)][-1]
    )


def restart():
    """Forgets all that a kernel knows of forms and runs, but not their files."""
    draft._drafts.clear()
    review._chosen.clear()
    cells.after_each.clear()


def picture(colour, size=(64, 64)):
    Image.new("RGB", size, colour).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def ask(channel, **request):
    """As the script of an upload or a download does. Gives the reply."""
    box = channel.children[-1]
    box.value = f"0.5 {json.dumps(request)}"
    assert len(box.placeholder) < 10**6
    return json.loads(box.placeholder.removeprefix("0.5 "))


def channels_in(view):
    return [widget for widget in widgets_in(view) if "nbkit-channel" in widget._dom_classes]


def upload(form, files, piece=2**19):
    (channel,) = channels_in(form)
    for number, (name, content) in enumerate(files):
        for at in range(0, max(1, len(content)), piece):
            data = base64.b64encode(content[at : at + piece]).decode()
            if ask(channel, name=name, size=len(content), at=at, number=number, count=len(files), data=data):
                return
