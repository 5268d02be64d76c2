"""Two ways to give the form photos: uploading them, and pointing at them."""

import base64
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path

from nbkit import markup
from nbkit.data.uploads import check_upload
from nbkit.errors import Error
from nbkit.notebook import parts, widgets
from nbkit.notebook.draft import Draft
from nbkit.storage import drive
from nbkit.storage.files import cause, listed, writing

MOST_NOTES = 20
# FileUpload sends all files in one message, and Jupyter drops the connection at 10 MiB, which is three photos. This
# sends them piece by piece through a hidden text box, and the kernel answers in its placeholder. The script watches
# that, because a hidden tab's timers fire as seldom as once a minute.
_SEND = """
(async () => {
  const pipe = this.closest('.nbkit-upload').querySelector('textarea'), piece = 2 ** 19;
  const files = [...this.files];
  this.disabled = true;
  try {
    for (const [number, file] of files.entries()) for (let at = 0; at == 0 || at < file.size; at += piece) {
      const reader = new FileReader();
      await new Promise(done => { reader.onloadend = done; reader.readAsDataURL(file.slice(at, at + piece)); });
      const data = reader.error ? null : reader.result.split('base64,')[1] || '';
      const answered = new Promise(done => new MutationObserver((_, watch) => done(watch.disconnect()))
        .observe(pipe, {attributeFilter: ['placeholder']}));
      pipe.value = JSON.stringify({name: file.name, size: file.size, at, data, number, count: files.length});
      pipe.dispatchEvent(new Event('input', {bubbles: true}));
      await answered;
      if (pipe.placeholder.startsWith('stop')) return;
    }
  } finally { this.disabled = false; this.value = ''; }
})()
"""
_CHOOSER = (
    '<label class="jupyter-button" style="display:block;padding:0 10px;height:28px;line-height:28px;cursor:pointer">'
    f'Upload photos, captions or a zip<input type="file" multiple onchange="{escape(_SEND)}" '
    'style="position:absolute;opacity:0;width:1px"></label>'
)


class Uploader:
    def __init__(self, draft: Draft, message: widgets.HTML) -> None:
        self._draft, self._message = draft, message
        # Of the current upload. Captions wait for its end, because its photos have the first claim on them.
        self._refusals: list[str] = []
        self._notes: list[str] = []
        self._captions: list[tuple[str, Path]] = []
        self._arrived: dict[str, str] = {}
        # The photos that the run had already, and that run. If others begin a new one, they belong there too.
        self._known: list[tuple[str, Path, Path]] = []
        self._answers = itertools.count()
        self._scratch = tempfile.TemporaryDirectory(prefix="nbkit-upload-")
        self._pipe = widgets.Textarea().add_class("nbkit-hidden").add_class("nbkit-pipe")
        self._pipe.observe(self._receive, "value")
        self.widget = widgets.HBox([widgets.HTML(_CHOOSER), self._pipe]).add_class("nbkit-upload")

    def _receive(self, change: dict[str, str]) -> None:
        if change["new"].startswith("{"):
            reply = "stop"
            try:
                self._take(**json.loads(change["new"]))
                reply = ""
            except Error as error:
                self._finish()
                self._message.value = markup.notice(str(error), markup.BAD)
            finally:
                with self._pipe.hold_sync():
                    self._pipe.value, self._pipe.placeholder = reply, f"{reply} {next(self._answers)}"

    def _take(self, name: str, size: int, at: int, data: str | None, number: int, count: int) -> None:
        part = Path(self._scratch.name, "part")
        with writing(part), part.open("ab" if at else "wb") as file:
            if data is None or file.tell() != at:
                raise Error(f"Part of {name} did not arrive. Upload it again; the files before it are kept.")
            file.write(base64.b64decode(data))
            received = file.tell()
        if not number and not at:
            self._refusals, self._notes, self._captions, self._known, self._arrived = [], [], [], [], {}
            self._draft.begin_upload()
        if received >= size:
            with self._noting_refusal():
                if not (photos := check_upload(name, part)):
                    self._captions.append((name, part.replace(part.with_name(str(number)))))
                elif (note := self._draft.upload_photos(name, part)) is None:
                    self._known.append((name, part.replace(part.with_name(str(number))), self._draft.folder))
                else:
                    self._notes.append(note)
                self._arrived |= photos
            if number + 1 == count:
                self._finish()
        if received < size or number + 1 < count:
            bar = markup.bar((number + received / max(1, size)) / count, markup.ACCENT, 4)
            html = markup.text(f"Uploading {name} ({number + 1} of {count})", markup.MUTED) + bar
        elif kept := count - len(self._refusals):
            html = markup.notice(f"Uploaded {kept} {'files' if kept > 1 else 'file'}.", markup.GOOD)
            html += "".join(markup.notice(note, markup.CAUTION) for note in _first([*filter(None, self._notes)]))
        else:
            html = ""
        self._message.value = html + "".join(markup.notice(refusal, markup.BAD) for refusal in _first(self._refusals))

    def _finish(self) -> None:
        while self._known:
            name, content, run = self._known.pop(0)
            with self._noting_refusal():
                note = None if run == self._draft.folder else self._draft.upload_photos(name, content)
                self._notes.append(f"{self._draft.name} already has {name}." if note is None else note)
        texts: dict[str, str] = {}
        while self._captions:
            with self._noting_refusal():
                texts |= self._draft.store_captions(*self._captions.pop(0))
        if texts or self._arrived:
            with self._noting_refusal():
                self._notes += self._draft.finish_upload(texts, self._arrived)

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._refusals.append(str(error))


def _first(notes: list[str]) -> list[str]:
    return notes if len(notes) <= MOST_NOTES else [*notes[:MOST_NOTES], f"There are {len(notes) - MOST_NOTES} more."]


class FolderPicker:
    """Lists a folder only when it is opened: Drive is slow."""

    def __init__(self, chosen: Callable[[Path], None], message: widgets.HTML) -> None:
        self._chosen, self._message = chosen, message
        on_drive, on_kaggle = drive.is_mounted(), Path("/kaggle/input").is_dir()
        self._path = drive.MOUNT / "MyDrive" if on_drive else Path("/kaggle/input") if on_kaggle else Path.cwd()
        self._place, self._inside = widgets.HTML(), widgets.Dropdown()
        parts.when_chosen(self._inside, self._entered)
        self.button = parts.button("Choose on Drive" if on_drive else "Choose a folder", self._open, message)
        use = parts.button("Use this folder", lambda: self._choose(self._path), message, "primary")
        self.widget = widgets.VBox([self._place, parts.row(self._inside, use)])
        parts.set_visible(self.widget, False)

    def _open(self, path: Path | None = None) -> None:
        path = path or self._path
        try:
            inside = [entry for entry in listed(path) if entry.is_dir() or entry.suffix.lower() in (".zip", ".parquet")]
        except OSError as error:
            raise Error(f"Cannot open {path}: {cause(error)}.") from None
        self._path, self._place.value = path, markup.text(str(path), markup.MUTED)
        entries = [(entry.name, str(entry)) for entry in inside if not entry.name.startswith(".")]
        parts.set_options(self._inside, "Go to…", {"↑ the folder above": str(path.parent), **dict(entries)})
        parts.set_visible(self.widget, True)

    def _entered(self, location: str) -> None:
        with parts.reporting_to(self._message):
            (self._open if (path := Path(location)).is_dir() else self._choose)(path)

    def _choose(self, path: Path) -> None:
        parts.set_visible(self.widget, False)
        self._chosen(path)
