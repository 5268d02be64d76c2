"""A Hugging Face repository, downloaded one needed file at a time. huggingface_hub alone handles the token."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from nbkit.errors import LOG_IN, Error
from nbkit.progress import advance
from nbkit.storage.headers import Header

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_SHORT = re.compile(rf"{_ID}(/(?P<file>.+\.safetensors))?")
_URL = re.compile(
    rf"(https?://)?(www\.)?(huggingface\.co|hf\.co)/{_ID}(/(tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<file>.+))?)?/?"
)


class AbsentError(Error):
    """The repository is there, and the file is not."""


@dataclass(frozen=True)
class Address:
    repo_id: str
    revision: str | None
    file: str | None


def parse_address(name: str, revision: str | None) -> Address | None:
    """An id, an id with a file's path after it, or the URL of either."""
    if not (match := _URL.fullmatch(name) or _SHORT.fullmatch(name)):
        return None
    in_url = unquote(match.groupdict().get("revision") or "main")
    revision = revision or in_url
    return Address(match["id"], None if revision == "main" else revision, match["file"] and unquote(match["file"]))


class _DownloadBar(tqdm):
    """Passes huggingface_hub's progress on, in megabytes, and prints nothing."""

    file_name = ""

    def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
        super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.file_name and self.total:
            total = math.ceil(self.total / 10**6)
            advance(
                f"Downloading {self.file_name}", total if self.n >= self.total else int(self.n) // 10**6, total, "MB"
            )
        return True


class Repository:
    def __init__(self, address: Address, first_file: str) -> None:
        """Finds the commit that has `first_file`. A gated repository refuses here, which costs no download."""
        self.repo_id = address.repo_id
        with self._explained(first_file):
            cached = huggingface_hub.try_to_load_from_cache(self.repo_id, first_file, revision=address.revision)
            if first_file.endswith(".json") or isinstance(cached, str):
                path = huggingface_hub.hf_hub_download(
                    self.repo_id, first_file, revision=address.revision, tqdm_class=_DownloadBar
                )
                self.commit = Path(path).parents[first_file.count("/")].name
            else:
                url = huggingface_hub.hf_hub_url(self.repo_id, first_file, revision=address.revision)
                self.commit = str(huggingface_hub.get_hf_file_metadata(url).commit_hash)
        self._revision = address.revision

    def files(self) -> set[str] | None:
        """Every file's name, or None when the Hub is out of reach and the cache must do."""
        try:
            siblings = huggingface_hub.model_info(self.repo_id, revision=self.commit).siblings
            return {file.rfilename for file in siblings or []}
        except Exception:  # The HTTP client, and so its exceptions, differ between huggingface_hub versions.
            return None

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of each file, in bytes. Empty when the Hub is out of reach."""
        with suppress(Exception):
            siblings = huggingface_hub.model_info(self.repo_id, revision=self.commit, files_metadata=True).siblings
            return {file.rfilename: file.size or 0 for file in siblings or []}
        return {}

    def cached(self, name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def download(self, name: str, by_revision: bool = False) -> Path:
        """Offline, the cache finds a file again only if one was asked for `by_revision`."""
        with self._explained(name):
            revision = self._revision if by_revision else self.commit
            bar = type("Bar", (_DownloadBar,), {"file_name": name})
            return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=revision, tqdm_class=bar))

    def header(self, name: str) -> Header | None:
        """Of a safetensors file, without its tensors. None if the file is something else."""
        with self._explained(name):
            try:
                parsed = huggingface_hub.parse_safetensors_file_metadata(self.repo_id, name, revision=self.commit)
            except errors.SafetensorsParsingError:
                return None
        return Header({key: tensor.dtype for key, tensor in parsed.tensors.items()}, parsed.metadata or {})

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise Error(
                f"{self.repo_id} is gated. Accept its terms at https://huggingface.co/{self.repo_id}, then {LOG_IN}."
            ) from None
        except errors.RepositoryNotFoundError:
            raise Error(
                f"{self.repo_id} is neither a folder here nor a model that Hugging Face shows you. "
                f"Check the spelling. If the model is private, {LOG_IN}."
            ) from None
        except errors.RevisionNotFoundError:
            raise Error(f"{self.repo_id} has no such branch, tag or commit. Check revision.") from None
        except errors.RemoteEntryNotFoundError:
            raise AbsentError(f"{self.repo_id} has no {name}. Copy the file's URL from its page again.") from None
        except Exception as error:
            raise Error(
                f"Could not download {name} of {self.repo_id} ({type(error).__name__}). Check the connection and "
                "the free disk space, then run this again. A token must be allowed to read gated repositories."
            ) from None
