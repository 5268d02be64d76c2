"""Two ways to give the form photos: uploading them, and pointing at them."""

import base64
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbkit import markup
from nbkit.errors import Error
from nbkit.notebook import parts, widgets
from nbkit.notebook.channel import PIECE_BYTES, channel, handler
from nbkit.notebook.draft import Draft
from nbkit.notebook.intake import Upload
from nbkit.storage import drive
from nbkit.storage.files import cause, listed, writing

MOST_NOTES = 20
# ipywidgets' FileUpload sends all files in one message, and Jupyter drops the connection at 10 MiB: three photos.
_SEND = handler(f"""
const files = [...this.files], piece = {PIECE_BYTES};
this.disabled = true;
try {{
  for (const [number, file] of files.entries()) for (let at = 0; at == 0 || at < file.size; at += piece) {{
    const reader = new FileReader();
    await new Promise(done => {{ reader.onloadend = done; reader.readAsDataURL(file.slice(at, at + piece)); }});
    const data = reader.error ? null : reader.result.split('base64,')[1] || '';
    if ((await ask({{name: file.name, size: file.size, at, data, number, count: files.length}})).error) return;
  }}
}} finally {{ this.disabled = false; this.value = ''; }}
""")
_CHOOSER = (
    '<label class="jupyter-button" style="display:block;padding:0 10px;height:28px;line-height:28px;cursor:pointer">'
    f'Upload photos, captions or a zip<input type="file" multiple onchange="{_SEND}" '
    'style="position:absolute;opacity:0;width:1px"></label>'
)


class Uploader:
    def __init__(self, draft: Draft, message: widgets.HTML) -> None:
        self._draft, self._message = draft, message
        self._upload: Upload | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="nbkit-upload-")
        self.widget = channel(_CHOOSER, self._receive)

    def _receive(self, name: str, size: int, at: int, data: str | None, number: int, count: int) -> dict[str, Any]:
        """A piece of one of `count` files. It has no `data` if the browser could not read it."""
        if not number and not at:
            self._upload = None
        try:
            self._upload = upload = self._upload or Upload(self._draft)
            with writing(path := Path(self._scratch.name, str(number))), path.open("ab" if at else "wb") as file:
                if data is None or file.tell() != at:
                    raise Error(f"Part of {name} did not arrive. Upload it again; the files before it are kept.")
                received = at + file.write(base64.b64decode(data))
        except Error as error:
            self._finish()
            self._message.value = markup.notice(str(error), markup.BAD)
            return {"error": str(error)}
        if received >= size:
            upload.add(name, path)
        if received < size or number + 1 < count:
            bar = markup.bar((number + received / max(1, size)) / count, markup.ACCENT, 4)
            html = markup.muted(f"Uploading {name} ({number + 1} of {count})") + bar
        else:
            self._finish()
            html = ""
            if kept := count - len(upload.refusals):
                html = markup.notice(f"Uploaded {kept} {'files' if kept > 1 else 'file'}.", markup.GOOD)
                html += _notices(upload.notes, markup.CAUTION)
        self._message.value = html + _notices(upload.refusals, markup.BAD)
        return {}

    def _finish(self) -> None:
        if upload := self._upload:
            self._upload = None
            upload.finish()


def _notices(notes: list[str], colour: str) -> str:
    if len(notes) > MOST_NOTES:
        notes = [*notes[:MOST_NOTES], f"There are {len(notes) - MOST_NOTES} more."]
    return "".join(markup.notice(note, colour) for note in notes)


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
        self._path, self._place.value = path, markup.muted(str(path))
        entries = [(entry.name, str(entry)) for entry in inside if not entry.name.startswith(".")]
        parts.set_options(self._inside, "Go to…", {"↑ the folder above": str(path.parent), **dict(entries)})
        parts.set_visible(self.widget, True)

    def _entered(self, location: str) -> None:
        with parts.reporting_to(self._message):
            (self._open if (path := Path(location)).is_dir() else self._choose)(path)

    def _choose(self, path: Path) -> None:
        parts.set_visible(self.widget, False)
        self._chosen(path)
