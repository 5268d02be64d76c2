"""The settings form, generated from the schema."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nbkit import demo, markup
from nbkit.config import Config
from nbkit.config.fields import Field, fields_by_group
from nbkit.config.privacy import without_secrets, without_tokens
from nbkit.config.schema import BASICS
from nbkit.config.toml import to_toml, toml_value
from nbkit.errors import Error, labels_on_screen
from nbkit.families import guess_family, known_model, menu
from nbkit.notebook import cells, intake, parts, widgets
from nbkit.notebook.draft import Change, draft_for
from nbkit.notebook.feedback import LABELS, applies
from nbkit.notebook.figures import setting_as_text, settings_table
from nbkit.notebook.photos import FolderPicker, Uploader
from nbkit.runtime import NAMED, notebook_shell
from nbkit.storage.places import runs_folder
from nbkit.storage.settings import LOCATIONS

# The help of each field of the first view.
HELP = {
    "output": "The run's folder. A new name for a started run makes a copy that starts afresh.",
    "goal": "A thing or an animal, a person or a character, or a visual style. It presets the rest.",
    "model": "Choose one, or give a Hugging Face id or URL, a folder or a .safetensors file.",
    "prompt": 'Such as "a photo of sks toy", where the made-up "sks" calls it up. It captions photos that have none.',
    "data": "Folders, zips or a Hugging Face dataset's URL, one on each line. Uploading and choosing add a line.",
}
_YES_OR_NO: dict[str, Any] = {"no": False, "yes": True}


class Form(parts.Shown):
    """Shows itself, and gives what it holds as `form.config`. `defaults` are the settings of a new run.

    Run all reads a form before anyone can touch it, so it opens on the run that was last shown, or else on the
    user's last trained run, or else on the demo.
    """

    def __init__(self, **defaults: Any) -> None:
        self._draft, groups = draft_for(runs_folder(), defaults), fields_by_group()
        self._menu = {entry.model: entry for entry in menu()}
        self._entries = {field.name: Entry(field, self._typed) for fields in groups.values() for field in fields}
        self._state, self._code, self._forecast = widgets.HTML(), widgets.HTML(), widgets.HTML()
        # What the last action on the run, on the photos, and on a command has to say.
        self._of_run, self._of_photos, self._of_command = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._groups = {
            parts.folded(title, self._grid(*names)): names
            for title, fields in groups.items()
            if title != BASICS and (names := [field.name for field in fields])
        }
        # Settings with mistakes give no config, and then the last one decides what is visible.
        self._last_config: Config | None = None
        self._forecast_settings: object = None
        self._runs = widgets.Dropdown()
        parts.when_chosen(self._runs, lambda folder: self._acting(self._draft.open, Path(folder)))
        self._add_model_choice()
        self._add_photo_choice()
        others = [field.name for field in groups[BASICS] if field.name not in LABELS]
        self.widget = parts.panel(
            self._state,
            parts.row(self._runs, parts.button("New run", self._draft.new_run, self._of_run)),
            self._of_run,
            self._grid("output", "goal", "model", "prompt"),
            self._entries["data"].widget,
            self._fit_check(),
            parts.folded("More settings", self._grid(*others), *self._groups),
            parts.folded("Paste a command or a config", *self._pasting()),
            parts.folded("As Python and TOML", self._code),
            key=("form", self._draft),
        )
        self._draft.listeners["form"] = self._draft_changed
        self._draft.reload()
        cells.after_each[self._draft] = self._draft.reload
        if notebook_shell():
            labels_on_screen.update(LABELS)
        self._show()

    @property
    def config(self) -> Config:
        """The form's settings. An `output` that is only a name is a folder in the runs folder."""
        return self._draft.config()

    def _static_html(self) -> str:
        draft = self._draft
        return markup.notice(*draft.feedback.state) + settings_table({"output": draft.name} | draft.settings)

    def _grid(self, *names: str) -> widgets.Widget:
        return widgets.Box([self._entries[name].widget for name in names]).add_class("nbkit-grid")

    def _add_model_choice(self) -> None:
        def chosen(model: str) -> None:
            if model != self._draft.settings.get("model"):
                self._typed("model", model)

        self._models = widgets.Dropdown(options=[("Other", ""), *((each.title, each.model) for each in menu())])
        self._about_model = widgets.HTML()
        parts.when_chosen(self._models, chosen)
        self._entries["model"].add(self._models, under=(self._about_model,))

    def _add_photo_choice(self) -> None:
        uploader = Uploader(self._draft, self._of_photos)
        picker = FolderPicker(partial(intake.add_folder, self._draft), self._of_photos)
        self._notice = widgets.HTML()
        add_instead = partial(intake.add_to_previous, self._draft)
        self._add_instead = parts.button("Add them to that run instead", add_instead, self._of_photos)
        under = (picker.widget, self._of_photos, self._notice, parts.row(self._add_instead))
        self._entries["data"].add(uploader.widget, picker.button, under=under)

    def _fit_check(self) -> widgets.Widget:
        machine = widgets.Dropdown(options=[("on this machine", ""), *((f"on Colab's {name}", name) for name in NAMED)])

        def forecast() -> None:
            from nbkit.memory.forecast import forecast_for  # imports torch

            config, self._forecast.value = self._draft.config(), markup.muted("Working it out…")
            self._forecast.value = markup.lines(forecast_for(config, machine.value or None).lines())

        check = parts.button("Will it fit?", forecast, self._forecast)
        return widgets.VBox([parts.row(check, machine), self._forecast])

    def _pasting(self) -> list[widgets.Widget]:
        command = widgets.Textarea(placeholder="accelerate launch train_dreambooth_lora.py ...", rows=6)
        command.observe(lambda change: setattr(command, "value", without_tokens(change.new)), "value")
        message = self._of_command

        def fill() -> None:
            from nbkit.notebook.pasting import paste  # imports the importers

            notes = paste(self._draft, command.value)
            command.value = ""
            message.value = markup.notice("The form is filled in.", markup.GOOD) + markup.lines(notes)

        return [command, parts.row(parts.button("Fill in the form", fill, message, "primary")), message]

    def _typed(self, name: str, value: Any) -> None:
        if name == "output":
            self._acting(self._draft.rename, value or "")
        elif name == "model":
            self._acting(self._change_model, value)
        else:
            self._acting(self._draft.change, name, value)

    def _change_model(self, model: str | None) -> None:
        """What came with the last model of the menu goes with it."""
        settings = self._draft.settings
        entries = (self._menu.get(each or "") for each in (settings.get("model"), model))
        before, after = (entry.settings if entry else {} for entry in entries)
        self._draft.change("model", model)
        dropped = {name: None for name, value in before.items() if settings.get(name) == value}
        if "distilled" in settings:  # It was said of the last model.
            dropped["distilled"] = None
        family = guess_family(settings.get("model") or demo.NAME)
        if model in self._menu and settings.get("model", demo.NAME) != demo.NAME and family is not guess_family(model):
            dropped |= {name: None for name in ("text_encoder", "vae", "components_from") if name in settings}
        for name, value in {**dropped, **after}.items():
            self._draft.change(name, value)

    def _acting(self, action: Callable[..., None], *arguments: Any) -> None:
        """If the action is refused, the form goes back to showing what the draft holds."""
        self._of_run.value = ""
        try:
            action(*arguments)
        except Error as error:
            self._draft_changed(Change.RELOADED)
            self._of_run.value = markup.notice(str(error), markup.BAD)

    def _draft_changed(self, change: Change) -> None:
        draft, feedback = self._draft, self._draft.feedback
        self._last_config = config = feedback.config or self._last_config
        settings = draft.settings | {"output": draft.name}
        problems = feedback.refusals | feedback.mistakes
        visible = {name: name in problems or not config or applies(name, config) for name in self._entries}
        for name, entry in self._entries.items():
            entry.set(settings.get(name))
            entry.say(problems.get(name), feedback.cautions.get(name))
            parts.set_visible(entry.widget, visible[name])
        for group, names in self._groups.items():
            parts.set_visible(group, any(visible[name] for name in names))
        known = self._menu.get(settings.get("model", ""))
        self._models.value = known.model if known else ""
        self._about_model.value = markup.text(about) if (about := _about(settings.get("model") or "")) else ""
        unsaved = markup.notice(f"NOT SAVED yet. {draft.failure}", markup.BAD) if draft.failure else ""
        self._state.value = markup.notice(*feedback.state) + unsaved
        self._notice.value = markup.notice(draft.notice, markup.CAUTION)
        parts.set_visible(self._add_instead, draft.previous is not None)
        self._code.value = _as_code(feedback.config) if feedback.config else markup.text(feedback.state[0])
        if self._forecast_settings != settings:
            self._forecast_settings, self._forecast.value = settings, ""
        if change in (Change.OPENED, Change.RENAMED):
            self._of_photos.value = self._of_command.value = ""
        if change not in (Change.SETTING, Change.PHOTOS):
            parts.set_options(self._runs, "Open another run…", draft.other_runs())
            parts.set_visible(self._runs, len(self._runs.options) > 1)


def _about(model: str) -> str:
    if known := known_model(model):
        return f"{known.summary} {known.terms}".strip() if known.model == model else known.terms
    facts = guess_family(model)
    if facts and len(facts.models) == 1 and (only := facts.models[0]).terms:
        return f"If this is {only.title}, or derives from it: {only.terms}"
    return ""


def _as_code(config: Config) -> str:
    settings = config.model_dump(mode="json", exclude_defaults=True)
    python = "".join(f"    {name}={value!r},\n" for name, value in settings.items())
    return (
        markup.text("Python", "font-weight:600")
        + markup.code(f"config = nbkit.Config(\n{python})")
        + markup.text("TOML, for python -m nbkit train FILE", "font-weight:600;margin-top:8px")
        + markup.code(to_toml(settings))
    )


class Entry:
    """One setting in the form: its input, and under that its help or what is wrong with it."""

    def __init__(self, field: Field, changed: Callable[[str, Any], None]) -> None:
        """`changed` is given None for an input that was emptied."""
        self._field, self._changed, self._is_being_set = field, changed, False
        self._help = HELP.get(field.name) or (f"{field.help} One on each line." if field.takes_several else field.help)
        self.input, self._note = parts.labelled(_input(field), LABELS.get(field.name, field.name)), widgets.HTML()
        self.input.observe(self._typed, "value")
        self.widget = widgets.VBox([self.input, self._note])

    def set(self, value: Any) -> None:
        if isinstance(self.input, widgets.Dropdown):
            value = self._field.default if value is None else value
            self._put("" if value is None else value)
            return
        values = value if isinstance(value, tuple | list) else [] if value is None else [value]
        lines = [toml_value(each) if isinstance(each, dict) else str(each) for each in values]
        # Spaces and empty lines that are being typed must stay.
        if lines != _lines_of(self.input.value):
            self._put("\n".join(lines))

    def say(self, mistake: str | None, caution: str | None) -> None:
        parts.mark(self.widget, "wrong", bool(mistake))
        if problem := mistake or caution:
            self._note.value = markup.text(problem, f"font-size:85%;color:{markup.BAD if mistake else markup.CAUTION}")
        else:
            self._note.value = markup.muted(self._help)

    def add(self, *beside: widgets.Widget, under: tuple[widgets.Widget, ...] = ()) -> None:
        self.widget.children = [parts.row(self.input, *beside), self._note, *under]

    def _put(self, shown: Any) -> None:
        self._is_being_set = True
        try:
            self.input.value = shown
        finally:
            self._is_being_set = False

    def _typed(self, change: dict[str, Any]) -> None:
        if self._is_being_set:
            return
        if isinstance(value := change["new"], str):
            # A notebook is saved with what its inputs hold.
            lines = [self._without_secrets(line) for line in value.split("\n")]
            self._put("\n".join(lines))
            given = _lines_of("\n".join(lines))
            value = (given if self._field.takes_several else "".join(given)) or None
        self._changed(self._field.name, value)

    def _without_secrets(self, line: str) -> str:
        if self._field.name in LOCATIONS and ("?" in line or "@" in line):
            line = without_secrets(line.strip())
        return without_tokens(line)


def _input(field: Field) -> widgets.Widget:
    if field.kind == "boolean" or field.choices:
        options: dict[str, Any] = {"automatic": ""} if field.default is None else {}
        options |= {choice: choice for choice in field.choices} if field.choices else _YES_OR_NO
        return widgets.Dropdown(options=list(options.items()))
    usual = "automatic" if field.name == "steps" else setting_as_text(field.default)
    if field.takes_several:
        return widgets.Textarea(placeholder=usual, rows=2)
    # Numbers are typed as text too, which lets a field be empty, or hold 1e-4. A name applies once it is complete.
    return widgets.Text(placeholder=usual, continuous_update=field.name != "output")


def _lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
