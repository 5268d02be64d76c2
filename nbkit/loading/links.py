"""A file behind a link: on Civitai, on Google Drive, or anywhere on https.

Opening one reads its first megabyte or its header, so a wrong file is refused before its download. It is kept on this
machine under its SHA-256, which a run pins.
"""

import hashlib
import math
import re
from dataclasses import replace
from email.message import Message
from pathlib import Path, PureWindowsPath
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from filelock import FileLock

from nbkit.errors import Error
from nbkit.events import advance, say, warning
from nbkit.interrupts import stop_if_asked
from nbkit.loading import web
from nbkit.loading.civitai import Kind, Offer, offer_at
from nbkit.loading.room import MB, require_room
from nbkit.runtime import machine_folder
from nbkit.seeds import digest
from nbkit.storage import headers, pins
from nbkit.storage.files import listed, writing

FIRST_BYTES = 2**20


class Link:
    def __init__(self, link: str, kind: Kind) -> None:
        """As in pip, a link may end in #sha256= and the file's hash."""
        if not re.match(r"https://[\w.-]+(:\d+)?(/|$)", link):
            raise Error(f"{link} is no https link. Give one, or download the file and give its path.")
        link, _, fragment = link.partition("#")
        if not (given := re.fullmatch("(?:sha256=([0-9a-f]{64}))?", fragment.lower())):
            raise Error(f"What follows the # of {link} is no SHA-256. Write #sha256= and all 64 digits, or nothing.")
        self._link, self._kind, self._pins = link, kind, pins.in_force()
        pin = re.fullmatch(r"(\d*):([0-9a-f]{64})", str(self._pins.get(self._key)))
        version, self._pinned = pin[1] if pin else "", pin[2] if pin else None
        self._sha256, self.size, self.start = self._pinned, 0, b""
        self._offer = Offer("", version=version)
        if not self.path:
            is_civitai = web.host_of(link) in web.CIVITAI
            self._offer = offer_at(link, kind, version, self._pinned) if is_civitai else _offer_of(link)
            if given[1] and self._offer.sha256 not in (None, given[1]):
                raise Error(f"Civitai publishes another SHA-256 for {link} than the one after its #.")
            self._offer = replace(self._offer, sha256=self._offer.sha256 or given[1])
            self._take(self._offer.sha256 or self._pinned)
        if not self.path:
            web.retried(link, self._read_start)
        self.name = self.path.name if self.path else self._name

    @property
    def path(self) -> Path | None:
        """None until it is downloaded."""
        return next(iter(listed(machine_folder("links") / self._sha256)), None) if self._sha256 else None

    @property
    def sha256(self) -> str:
        """If neither the site nor the run knows it, this downloads the file."""
        return self._sha256 or self.fetch().parent.name

    @property
    def known_sha256(self) -> str | None:
        return self._sha256

    def missing(self) -> dict[Path, int]:
        return {} if self.path else {self._partial: max(0, self.size - self._received())}

    def fetch(self) -> Path:
        if path := self.path:
            return path
        require_room(self.missing())
        with writing(folder := self._partial.parent):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._partial.with_suffix(".lock")):
                if not self._take_known():
                    self._download()
        assert self.path
        return self.path

    @property
    def _key(self) -> str:
        """A share link is a secret of sorts, and so is not spelled out once more."""
        return f"link {digest(self._link)}"

    def _take(self, sha256: str | None) -> None:
        if sha256 and self._pinned not in (None, sha256):
            if self._kind != "zip":
                raise Error(
                    f"{self._link} no longer gives the file that this run started on. Nothing was changed. Put that "
                    "file back, or export the run, and give the export as start_from to a new one."
                )
            say(warning(f"{self._link} has changed since this run started."))
            self._pinned = None
        if sha256:
            self._sha256, self._pins[self._key] = sha256, f"{self._offer.version}:{sha256}"

    def _take_known(self) -> bool:
        """An earlier download of what the link gives now has left its hash."""
        known = self._partial.with_suffix(".sha256")
        if not self.path and known.exists() and listed(machine_folder("links") / (sha256 := known.read_text())):
            self._take(sha256)
        return bool(self.path)

    def _read_start(self) -> None:
        with web.get(self._offer.url, self._link) as response:
            start, wanted = bytearray(), FIRST_BYTES
            for chunk in response.iter_content(FIRST_BYTES):
                start += chunk
                if len(start) >= (wanted := max(FIRST_BYTES, headers.header_bytes(bytes(start[:9])))):
                    break
        self.start, facts = bytes(start[:wanted]), response.headers
        self.size = int(length) if (length := facts.get("Content-Length", "")).isdecimal() else 0
        self._validator = facts.get("ETag") or facts.get("Last-Modified") or ""
        (described := Message())["Content-Disposition"] = facts.get("Content-Disposition", "")
        name = self._offer.name or described.get_filename() or unquote(urlsplit(self._offer.url).path)
        self._name = _file_name(name, self._offer.base_model, self._kind)
        if self._kind == "zip" and not self.start.startswith(b"PK"):
            raise Error(f"{self._link} is no zip. Zip the photos, and give that file's link.")
        version = self._offer.sha256 or digest(self._link, self._validator, self.size, _sha256_of(self.start))
        self._partial = machine_folder("links") / "partial" / version
        self._take_known()

    def _download(self) -> None:
        if not self.size or self._received() > self.size:
            self._partial.unlink(missing_ok=True)
        if not self.size or self._received() < self.size:
            web.retried(self._link, self._receive, self._received)
        with self._partial.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if self._offer.sha256 not in (None, sha256):
            self._partial.unlink()
            raise Error(f"The download of {self._link} lacks its published SHA-256, and was deleted. Run this again.")
        (folder := machine_folder("links") / sha256).mkdir(exist_ok=True)
        self._partial.replace(folder / self._name)
        self._partial.with_suffix(".sha256").write_text(sha256)
        self._take(sha256)

    def _received(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _receive(self) -> None:
        task, total = f"Downloading {self._name}", math.ceil(self.size / MB) or None
        rest = {"Range": f"bytes={self._received()}-"} if self._received() else {}
        with web.get(self._offer.url, self._link, rest) as response:
            if (response.headers.get("ETag") or response.headers.get("Last-Modified") or "") != self._validator:
                self._partial.unlink(missing_ok=True)
                raise Error(f"{self._link} has changed during its download. Run this again.")
            # A server may send the whole file all the same.
            with self._partial.open("ab" if response.status_code == 206 else "wb") as file:
                for chunk in response.iter_content(FIRST_BYTES // 4):
                    stop_if_asked()
                    file.write(chunk)
                    advance(task, min(file.tell() // MB, (total or 1) - 1), total, "MB")
        if self._received() < self.size:
            raise web.TemporaryError(f"The download of {self._name} was cut short")
        advance(task, total or 1, total, "MB")


def _offer_of(link: str) -> Offer:
    host, url = web.host_of(link), urlsplit(link)
    query = dict(parse_qsl(url.query))
    if host in web.DRIVE:
        in_path = re.search(r"/file(?:/u/\d+)?/d/([\w-]+)", url.path)
        if not (file := in_path[1] if in_path else query.get("id")):
            raise Error(f"{link} is no file's link. Share one file, or a zip of the folder, and give its link.")
        key = {name: value for name, value in query.items() if name == "resourcekey"}
        return Offer(f"https://drive.google.com/uc?{urlencode({'id': file, **key})}")
    if host == "dropbox.com":
        url = url._replace(query=urlencode(query | {"dl": 1}))
    elif host in ("huggingface.co", "hf.co"):
        url = url._replace(netloc="huggingface.co", path=url.path.replace("/blob/", "/resolve/", 1))
    return Offer(url.geturl())


def _file_name(given: str, base_model: str, kind: Kind) -> str:
    """A site's name is never a path. Civitai's word for the base model goes in, since the page is asked only once."""
    name = PureWindowsPath(re.sub(r"[^\w./\\ -]", "_", given))
    stem = name.stem.strip(". ")[:50] or "download"
    if kind == "model" and base_model:
        stem += f" ({re.sub(r'[^A-Za-z0-9. -]', '_', base_model)[:30]})"
    return stem + (".zip" if kind == "zip" else name.suffix[:15])


def _sha256_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
