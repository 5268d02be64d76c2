"""One file of a Hub model, downloaded into the Hugging Face cache so that it can be resumed.

`hf_hub_download` deletes its partial file on any failure, Stop included, and under Xet drives two bars with different
counts. So the bytes are appended here, in order, and the file's length is both the bar and the place to resume from.
The cost is that this module knows the cache's layout: `blobs`, `snapshots` and `refs`.
"""

import hashlib
import math
import os
import re
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
from huggingface_hub import HfFileMetadata, constants
from huggingface_hub.utils import WeakFileLock, build_hf_headers

from nbkit import network
from nbkit.errors import Error
from nbkit.events import advance, tracked
from nbkit.interrupts import stop_if_asked
from nbkit.network import HubError, Token
from nbkit.storage.drive import free_bytes

MB = 10**6
# After this many seconds without a byte from Xet, plain HTTP takes over.
XET_TIMEOUT = 30.0
# The host memory that hf_xet may fill while it runs ahead of its reader. Newer versions take less on a small machine.
BUFFER_BYTES = 2500 * MB

# Is told the partial file, how many bytes it has, and how many it will have.
OnBytes = Callable[[Path, int, int], None]


def file_metadata(repo_id: str, name: str, revision: str, token: Token) -> HfFileMetadata:
    url = huggingface_hub.hf_hub_url(repo_id, name, revision=revision)
    metadata = huggingface_hub.get_hf_file_metadata(url, token=token)
    # The commit and the etag become names in the cache.
    names = (metadata.commit_hash, metadata.etag)
    if metadata.size is None or not all(re.fullmatch(r"\w[\w.-]*", name or "") for name in names):
        raise HubError(
            f"Something other than Hugging Face answered for {repo_id}. "
            "Check HF_ENDPOINT and any proxy, or sign in to this network."
        )
    return metadata


class Download:
    def __init__(self, repo_id: str, name: str, commit: str, on_bytes: OnBytes | None = None) -> None:
        self._repo_id, self._name, self._commit, self._on_bytes = repo_id, name, commit, on_bytes
        self._folder = Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}").expanduser().absolute()
        self._path = self._folder / "snapshots" / commit / name
        self._size = self._received = 0
        self._shown = -1
        self._may_use_xet = not constants.HF_HUB_DISABLE_XET

    def run(self, revision: str) -> Path:
        """Also records that `revision` names this commit, which is how the cache finds the file offline."""
        if any(".." in Path(name).parts or Path(name).is_absolute() for name in (self._name, revision)):
            raise Error(f"{self._repo_id} has no {self._name}. Copy the file's URL from its page again.")
        if not self._path.exists():
            network.request(self._repo_id, self._attempt, received=lambda: self._received)
            self._show(has_ended=True)
        ref = self._folder / "refs" / revision
        with suppress(OSError):  # A read-only cache is still usable.
            if revision != self._commit and not (ref.is_file() and ref.read_text() == self._commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self._commit)
        return self._path

    def _attempt(self, token: Token) -> None:
        metadata = file_metadata(self._repo_id, self._name, self._commit, token)
        self._size = metadata.size or 0
        blob = self._folder / "blobs" / str(metadata.etag)
        # huggingface_hub's own lock, so that two processes do not append to one file.
        lock = self._folder.parent / ".locks" / self._folder.name / f"{blob.name}.lock"
        for folder in (blob.parent, lock.parent, self._path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if self._path.exists():
                return
            if not blob.exists():
                self._fetch(blob, metadata, token)
            self._path.unlink(missing_ok=True)  # a link whose blob was deleted
            try:
                self._path.symlink_to(os.path.relpath(blob, self._path.parent))
            except OSError:  # Drive has no links.
                blob.replace(self._path)

    def _fetch(self, blob: Path, metadata: HfFileMetadata, token: Token) -> None:
        partial = blob.with_name(f"{blob.name}.incomplete")
        with partial.open("ab") as file:
            resumed_at = self._received = file.tell()
            self._require_room()
            self._tell(file)
            if metadata.xet_file_data and self._may_use_xet and self._received < self._size:
                self._append(file, _over_xet(metadata.xet_file_data, self._received, self._size, token))
                self._may_use_xet = self._received == self._size
            if self._received < self._size:
                resumed_at = self._received
                url = huggingface_hub.hf_hub_url(self._repo_id, self._name, revision=self._commit)
                self._append(file, _over_http(url, self._received, token))
        if self._received < self._size:
            raise ConnectionError("The body ended early.")
        if self._received > self._size or (resumed_at and not self._has_checksum(partial, blob.name)):
            partial.unlink()
            raise ConnectionError("The pieces do not make the file.")
        partial.replace(blob)

    def _require_room(self) -> None:
        needed, free = self._size - self._received, free_bytes(self._folder)
        if free is not None and free < needed:
            raise Error(
                f"The disk is too full for {self._repo_id}: {self._name} needs {math.ceil(needed / MB):,} MB more in "
                f"{self._folder.parent}, which has {free // MB:,} MB free. Delete other models there, or set HF_HOME "
                "to a larger disk, and run this again."
            )

    def _append(self, file: BinaryIO, chunks: Generator[bytes, None, None]) -> None:
        with closing(chunks):
            for chunk in chunks:
                self._received += file.write(chunk)
                self._tell(file)
                stop_if_asked()

    def _tell(self, file: BinaryIO) -> None:
        self._show()
        if self._on_bytes:
            file.flush()
            self._on_bytes(Path(file.name), self._received, self._size)

    def _has_checksum(self, path: Path, etag: str) -> bool:
        """A large file's etag is its SHA-256. A small file's is not, so it is not checked."""
        if not re.fullmatch("[0-9a-f]{64}", etag):
            return True
        checksum = hashlib.sha256()
        with path.open("rb") as file:
            for _ in tracked(f"Checking {self._name}", range(0, self._size, 32 * MB)):
                checksum.update(file.read(32 * MB))
                stop_if_asked()
        return checksum.hexdigest() == etag

    def _show(self, has_ended: bool = False) -> None:
        total = max(1, math.ceil(self._size / MB))
        done = total if has_ended else min(self._received // MB, total - 1)
        # If a damaged file starts again, the bar waits for it.
        if done > self._shown:
            self._shown = done
            advance(f"Downloading {self._name}", done, total, "MB")


def first_bytes(repo_id: str, name: str, commit: str, count: int, token: Token) -> bytes:
    url, headers = huggingface_hub.hf_hub_url(repo_id, name, revision=commit), build_hf_headers(token=token)
    response = huggingface_hub.get_session().get(
        url,
        headers=headers | {"Range": f"bytes=0-{count - 1}"},
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        follow_redirects=True,
    )
    huggingface_hub.hf_raise_for_status(response)
    return response.content[:count]


def _over_http(url: str, start: int, token: Token) -> Generator[bytes, None, None]:
    headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    # The client drops the token when it is redirected to another host.
    with session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        huggingface_hub.hf_raise_for_status(response)
        # A server may ignore the range, and send the whole file.
        to_skip = 0 if response.status_code == 206 else start
        for chunk in response.iter_bytes():
            yield chunk[to_skip:]
            to_skip = max(0, to_skip - len(chunk))


def _over_xet(xet: Any, start: int, size: int, token: Token) -> Generator[bytes, None, None]:
    """Ends early if Xet is absent, fails or stalls. HTTP then carries on, or finds the cause."""

    def read() -> Iterator[bytes]:
        headers = build_hf_headers(token=token)
        group = session.new_download_stream_group(token_refresh_url=xet.refresh_route, token_refresh_headers=headers)
        yield from group.download_stream(hf_xet.XetFileInfo(xet.file_hash, size), start=start)

    with suppress(Exception):
        import hf_xet  # type: ignore[import-untyped]

        # hf_xet retries for minutes without returning to Python, so it is read in a thread.
        session, chunks, thread = hf_xet.XetSession(), read(), ThreadPoolExecutor(1)
        try:
            while chunk := thread.submit(next, chunks, b"").result(XET_TIMEOUT):
                yield chunk
        finally:
            session.sigint_abort()
            thread.shutdown(wait=False)
