"""Buttons that download a file from the kernel to the user's computer, in Colab, Kaggle and Jupyter alike.

Each of those serves files in its own way, or only some folders. So a script asks for the file piece by piece, and
joins the pieces in the browser.
"""

import base64
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nbkit import markup
from nbkit.export.result import Result
from nbkit.notebook import parts, widgets
from nbkit.notebook.channel import PIECE_BYTES, channel, handler
from nbkit.notebook.display import run_listeners
from nbkit.notebook.internals import running_cell
from nbkit.storage.files import cause
from nbkit.storage.history import History
from nbkit.storage.settings import public_name
from nbkit.training.suggestion import strength_for

_FETCH = handler("""
const note = this.nextElementSibling, pieces = [], click = Math.random();
let at = 0, reply;
this.disabled = true;
note.textContent = 'Waiting for the kernel, which answers when no cell is running…';
try {
  while ((reply = await ask({click, at})).data) {
    const text = atob(reply.data), bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    pieces.push(new Blob([bytes]));
    at += bytes.length;
    note.textContent = `${Math.min(100, Math.floor(100 * at / reply.size))}%`;
  }
  if (reply.error) return note.textContent = reply.error;
  const link = document.createElement('a');
  // In an inline handler, a bare URL is the document's address.
  link.href = window.URL.createObjectURL(new Blob(pieces, {type: 'application/octet-stream'}));
  link.download = reply.name;
  link.click();
  setTimeout(() => window.URL.revokeObjectURL(link.href), 600000);
  note.textContent = "It is in your browser's downloads.";
} finally { setTimeout(() => this.disabled = false, 500); }
""")


class DownloadButton:
    """A folder comes as a zip, which is made on the way and takes no room on Drive."""

    def __init__(self, path: Path, purpose: str, is_main: bool = False) -> None:
        self._path, self._is_folder = path, path.is_dir()
        files = sorted(each for each in path.rglob("*") if each.is_file()) if self._is_folder else [path]
        self._sizes = {file: file.stat().st_size for file in files}
        self._name, self._size = f"{path.name}.zip" if self._is_folder else path.name, sum(self._sizes.values())
        # The transfer under way: the request that it expects, and what it has yet to send.
        self._expected, self._pieces = "", iter(list[bytes]())
        style = "jupyter-button mod-primary" if is_main else "jupyter-button"
        html = (
            f'<button class="{style}" style="height:28px;padding:0 10px;margin-right:8px" onclick="{_FETCH}">'
            f"Download ({tqdm.format_sizeof(self._size, 'B')})</button><span></span>"
            + markup.muted(f"{self._name}: {purpose}")
        )
        self.widget = channel(html, self._reply)

    def _reply(self, click: float, at: int) -> dict[str, Any]:
        """No data means the end."""
        if not at:
            self._pieces = self._zipped() if self._is_folder else self._pieces_of(self._path)
        elif self._expected != f"{click} {at}":
            return {"error": "The download was interrupted. Press the button again."}
        try:
            data = next(self._pieces, b"")
        except OSError as error:
            return {"error": f"Cannot read {self._path.name}: {cause(error)}. Export it again."}
        self._expected = f"{click} {at + len(data)}"
        return {"name": self._name, "size": self._size, "data": base64.b64encode(data).decode()}

    def _pieces_of(self, path: Path) -> Iterator[bytes]:
        """The file is opened for each piece, because Drive may be mounted anew in between."""
        size, first = self._sizes[path], b""
        for offset in range(0, size, PIECE_BYTES):
            with path.open("rb") as file:
                # An export's header names its weights, and comes in another order each time that it is written.
                head = file.read(min(PIECE_BYTES, 2**16))
                file.seek(offset)
                data = file.read(PIECE_BYTES)
            if len(data) != min(PIECE_BYTES, size - offset) or head != (first := first or head):
                raise OSError("it has changed")
            yield data

    def _zipped(self) -> Iterator[bytes]:
        # Weights hardly shrink. Plain storing would need each file's checksum before its content.
        with zipfile.ZipFile(pipe := _Pipe(), "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
            for path in self._sizes:
                with archive.open(path.relative_to(self._path.parent).as_posix(), "w", force_zip64=True) as entry:
                    for piece in self._pieces_of(path):
                        entry.write(piece)
                        yield from pipe.drained(PIECE_BYTES)
        yield from pipe.drained(1)


class _Pipe(io.RawIOBase):
    """A file that cannot seek, and holds only what has not been taken from it."""

    def __init__(self) -> None:
        self._held = bytearray()

    def write(self, content: Any) -> int:
        self._held += content
        return len(content)

    def drained(self, at_least: int) -> Iterator[bytes]:
        while len(self._held) >= at_least:
            yield bytes(self._held[:PIECE_BYTES])
            del self._held[:PIECE_BYTES]


def downloads(result: Result, files: Mapping[Path, str]) -> list[widgets.Widget]:
    # One file that serves every program spares the user a choice.
    offered = [*files][:1] if "diffusers" in result.further_tools else files
    buttons = (DownloadButton(path, files[path], is_main=not number).widget for number, path in enumerate(offered))
    return [widgets.HTML(_how_to_use(result)), *buttons]


class DownloadSection:
    """Shows itself, for `download()`. Its buttons step aside when a later cell, or `Review`, turns to another run."""

    def __init__(self, result: Result, files: Mapping[Path, str]) -> None:
        self._folder, self._step, self._lineage = result.run.path, result.step, result.lineage
        self._done, self._cell = len(result.history), running_cell()
        self._notice, self._content = widgets.HTML(), widgets.VBox(downloads(result, files))
        key = "download", (self._folder, self._step)
        listed = "".join(markup.muted(f"{path}: {purpose}") for path, purpose in files.items())
        parts.show(parts.panel(self._notice, self._content, key=key), _how_to_use(result) + listed)
        run_listeners[key] = self._follow

    def _follow(self, folder: Path, history: History) -> None:
        if running_cell() == self._cell:
            return
        is_same = folder == self._folder and history.lineage(self._step) == self._lineage
        notice = ""
        if not is_same:
            now = f"the notebook has turned to {folder.name}"
            if folder == self._folder:
                now = "that run has since gone back, or started again"
            notice = f"This was step {self._step} of {self._folder.name}, but {now}. Run this cell again for its files."
        elif len(history) > self._done:
            notice = f"{folder.name} has since trained on to step {len(history)}. Run this cell again to catch up."
        self._notice.value = markup.notice(notice, markup.CAUTION)
        parts.set_visible(self._content, is_same)


def _how_to_use(result: Result) -> str:
    done, total = result.details.step, result.settings["steps"]
    heading = f"{result.run.path.name}, step {result.step}"
    if done < total:
        heading += f" (unfinished: {done} of {total} steps)"
    facts = {} if result.is_whole_model else {"Base model": public_name(result.settings["model"])}
    if result.trigger:
        facts["Trigger words"] = result.trigger
    if usage := result.objective.usage_elsewhere:
        facts["Use it with"] = usage
    elif not result.is_whole_model:
        facts["Strength"] = "Start at 1, as in the gallery. Try 0.7 if it overpowers your prompt."
        if (strength := strength_for(result.run.measures(result.history, largest=1), result.step)) != 1:
            facts["Strength"] = f"Start at {strength:g}: at 1, as in the gallery, it weakens the rest of a prompt."
    return markup.title(heading) + markup.facts(facts.items())
