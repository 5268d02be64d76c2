"""The calls to a private bucket on the Hugging Face Hub, each with a time limit.

A bucket, and no repository: it has no history, so a deleted checkpoint gives its space back, and no limit on commits.
"""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors, utils

from nbkit import network, runtime
from nbkit.errors import Error
from nbkit.interrupts import stop_if_asked

T = TypeVar("T")

# The library's calls have no time limit. One gets this long, and the time for its bytes at this rate.
SECONDS_A_CALL, SLOWEST_BYTES_A_SECOND = 120.0, 200_000
_THREAD = "nbkit bucket"
_NAME = re.compile(r"(?:(?:https://(?:huggingface\.co|hf\.co)|hf:/)/buckets/)?((?:\w[\w.-]*/)?\w[\w.-]*)/?", re.ASCII)

# It logs each of its own retries, under whichever cell is running.
logging.getLogger("huggingface_hub.utils._http").addFilter(lambda record: record.threadName != _THREAD)


class BucketError(Error, OSError):
    """A runs folder on the Hub cannot be read or written."""

    def __init__(self, cause: str, remedy: str = "", retry_after: int = 0, status: int | None = None) -> None:
        super().__init__(f"{cause}. {remedy}".strip())
        self.retry_after, self.status = retry_after, status


class Bucket:
    def __init__(self, name: str, in_background: bool = False) -> None:
        """In the background a call is tried once, and shows nothing."""
        self.name, self._in_background = name, in_background

    @classmethod
    def opened(cls, name: object) -> Bucket:
        """Creates it if need be. Raises unless it is private, and the token may write to it."""
        if not (match := _NAME.fullmatch(name.strip()) if isinstance(name, str) else None):
            raise Error('That cannot name a place on Hugging Face. Give one like "your-name/nbkit", without spaces.')
        if match[1].startswith("hf_"):
            raise Error(f'That looks like a token. Give "your-name/nbkit", and {runtime.how_to_give_a_token()}.')
        url = cls(match[1])._call(lambda api: api.create_bucket(match[1], private=True, exist_ok=True))
        bucket = cls(cls(url.bucket_id).require_private())
        try:
            # Unlike an upload, a deletion shows the right to write even when the quota is full.
            bucket._call(lambda api: api.batch_bucket_files(bucket.name, delete=[".nbkit-has-no-such-file"]))
        except BucketError as error:
            if error.status in (401, 403):
                raise
        return bucket

    def require_private(self) -> str:
        """Returns its name as the Hub spells it."""
        info = self._call(lambda api: api.bucket_info(self.name))
        if not info.private:
            remedy = f"Make it private at https://huggingface.co/buckets/{self.name}/settings, or choose another name."
            raise BucketError(f"{self.name} is public, and would show your photos to everyone", remedy)
        return info.id

    def files(self, prefix: str = "", is_known: bool = False) -> list[huggingface_hub.BucketFile]:
        """If an earlier list `is_known`, a failure is retried only once."""
        entries = self._call(lambda api: [*api.list_bucket_tree(self.name, prefix, recursive=True)], 0, is_known)
        return [entry for entry in entries if isinstance(entry, huggingface_hub.BucketFile)]

    def download(self, targets: Mapping[str, Path], size: int) -> None:
        self._call(
            lambda api: api.download_bucket_files(self.name, [*targets.items()], raise_on_missing_files=True), size
        )

    def header(self, name: str) -> bytes:
        """The JSON at the top of a safetensors file."""

        def read(api: huggingface_hub.HfApi) -> bytes:
            files = huggingface_hub.HfFileSystem(token=api.token, skip_instance_cache=True)
            with files.open(f"buckets/{self.name}/{name}", cache_type="none") as file:
                return file.read(min(int.from_bytes(file.read(8), "little"), 2**25))

        return self._call(read)

    def among(self, names: Collection[str]) -> list[huggingface_hub.BucketFile]:
        """Those of these files that it has."""
        return self._call(lambda api: [*api.get_bucket_paths_info(self.name, names)]) if names else []

    def upload(self, sources: Mapping[str, Path], size: int) -> list[huggingface_hub.BucketFile]:
        """Returns what the bucket then has of these. Older releases of the library do not report a refused file."""
        added: list[tuple[str | Path | bytes, str]] = [(path, name) for name, path in sources.items()]
        self._call(lambda api: api.batch_bucket_files(self.name, add=added), size)
        return self.among(sources)

    def copy(self, file: huggingface_hub.BucketFile, name: str) -> None:
        self._call(lambda api: api.batch_bucket_files(self.name, copy=[("bucket", self.name, file.xet_hash, name)]))

    def delete(self, names: Collection[str]) -> None:
        there = [file.path for file in self.among(names)]
        self._call(lambda api: api.batch_bucket_files(self.name, delete=there))

    def _call(self, call: Callable[[huggingface_hub.HfApi], T], size: int = 0, is_known: bool = False) -> T:
        def attempt(token: network.Token) -> T:
            seconds = SECONDS_A_CALL + size / SLOWEST_BYTES_A_SECOND
            return _within(seconds, lambda: call(huggingface_hub.HfApi(token=token)), not self._in_background)

        try:
            if self._in_background:
                return network.request_once(self.name, attempt)
            return network.request(self.name, attempt, is_known)
        except Exception as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> BucketError:
        """A server's own words are left out, because they may repeat the request."""
        if isinstance(error, network.HubError):
            if error.status not in (401, 403):
                return BucketError(error.cause, "" if self._in_background else error.remedy, error.retry_after)
            status: int | None = error.status
        else:
            # Xet gives its status only in words.
            in_words = re.search(r"\b(4\d\d|5\d\d) [A-Z]", str(error))
            status = network.status_of(error) or (int(in_words[1]) if in_words else None)
        token = f"Check the owner's name, and {runtime.how_to_give_a_token()}. It needs write access."
        if status == 403 and self._in_background:
            remedy = "Make room at https://huggingface.co/settings/billing, or give a token that may write."
            return BucketError("Your storage on Hugging Face is full, or your token may not write", remedy)
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            return BucketError(f"Hugging Face does not let you write to {self.name}", token, status=status)
        if status == 404:
            return BucketError(f"Hugging Face shows you no {self.name}", token)
        reason = f"HTTP {status}" if status else type(error).__name__
        remedy = "" if self._in_background else "Check the connection, and run this again."
        return BucketError(f"A transfer failed for {self.name} ({reason})", remedy)


def _within(seconds: float, call: Callable[[], T], heeds_stop: bool) -> T:
    """In a thread that is left behind if it hangs, because Xet does not return to Python until it has finished."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    had_bars, deadline = not utils.are_progress_bars_disabled(), time.monotonic() + seconds
    try:
        if had_bars:
            utils.disable_progress_bars()
        # Python starts no thread while it shuts down.
        with suppress(RuntimeError):
            threading.Thread(target=work, name=_THREAD, daemon=True).start()
            while not wait([future], 0.1).done:
                if heeds_stop:
                    stop_if_asked()
                if time.monotonic() > deadline:
                    raise TimeoutError
        return future.result() if future.done() else call()
    finally:
        if had_bars:
            utils.enable_progress_bars()
