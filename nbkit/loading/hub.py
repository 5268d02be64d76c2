"""A Hugging Face model repository, downloaded one needed file at a time."""

import errno
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoSibling
from tqdm import tqdm

from nbkit import network
from nbkit.errors import Error
from nbkit.events import advance
from nbkit.loading.download import Downloads
from nbkit.network import HubError, Token
from nbkit.storage import pins
from nbkit.storage.headers import Header, Place

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_SHORT = re.compile(rf"{_ID}(/(?P<file>.+\.(safetensors|gguf)))?")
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


class Repository:
    def __init__(self, address: Address, first_file: str) -> None:
        """Finds the commit that has `first_file`. A gated repository refuses here, which costs no download."""
        self.repo_id = address.repo_id
        # Set if the Hub failed, and only the cache is used.
        self._failure: HubError | None = None
        with self._explained(first_file):
            self.commit = pins.resolve(self.repo_id, address.revision, partial(self._commit_with, first_file))

    def _commit_with(self, file: str, revision: str) -> str:
        # Both become paths in the cache.
        if any(".." in Path(name).parts or Path(name).is_absolute() for name in (file, revision)):
            raise Error(f"{self.repo_id} has no {file} at {revision}. Copy the file's URL from its page again.")

        def ask(token: Token) -> str:
            url = huggingface_hub.hf_hub_url(self.repo_id, file, revision=revision)
            commit = huggingface_hub.get_hf_file_metadata(url, token=token).commit_hash or ""
            if not re.fullmatch("[0-9a-f]{40}", commit):
                raise HubError(
                    f"Something other than Hugging Face answered for {self.repo_id}",
                    "Check HF_ENDPOINT and any proxy, or sign in to this network.",
                )
            return commit

        cached = huggingface_hub.try_to_load_from_cache(self.repo_id, file, revision=revision)
        self._revision, self._is_cached = revision, isinstance(cached, str)
        try:
            with self._explained(file, errors.RevisionNotFoundError):
                return network.request(self.repo_id, ask, self._is_cached)
        except HubError as error:
            if not isinstance(cached, str):
                raise
            self._failure = error
            return Path(cached).parents[file.count("/")].name

    @cached_property
    def files(self) -> dict[str, RepoSibling]:
        """Empty if the Hub is unreachable and the model is cached."""

        def list_files(token: Token) -> dict[str, RepoSibling]:
            info = huggingface_hub.model_info(
                self.repo_id,
                revision=self.commit,
                files_metadata=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                token=token,
            )
            return {file.rfilename: file for file in info.siblings or []}

        if not self._failure:
            try:
                with self._explained("the list of files"):
                    return network.request(self.repo_id, list_files)
            except HubError as error:
                if not self._is_cached:
                    raise
                self._failure = error
        return {}

    def size_of(self, name: str) -> int:
        return (self.files[name].size or 0) if name in self.files else 0

    def require_listing(self) -> None:
        """Call before saying that a file is missing: without the Hub's list, only the cache is known to lack it."""
        if self._failure:
            raise self._failure

    def cached(self, name: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def missing(self, names: Iterable[str]) -> dict[Path, int]:
        """The size of each that is yet to be downloaded, by a path on the cache's disk."""
        folder = Path(constants.HF_HUB_CACHE, self.repo_id)
        return {folder / name: self.size_of(name) for name in names if not self.cached(name)}

    def download(self, name: str) -> Path:
        (path,) = self.downloads([name])
        return path

    def downloads(self, names: Sequence[str]) -> Generator[Path, None, None]:
        """Yields each file once it is there. The next large one downloads meanwhile, until the generator is closed."""
        missing = [name for name in names if not self.cached(name)]
        listed = (self.files[name] for name in missing if name in self.files)
        # A file that is not in LFS has at most 10 MB, and does not come over Xet. A mirror may list no sizes.
        large = {file.rfilename: file for file in listed if file.lfs or file.size is None}
        if missing:
            self.require_listing()
        with closing(Downloads(self.repo_id, self.commit, large)) as downloads:
            for name in names:
                with self._explained(name):
                    downloads.wait_for(name)
                    path = self.cached(name) or self._download_small(name)
                self._record_revision(snapshot=path.parents[name.count("/")])
                yield path

    def _download_small(self, name: str) -> Path:
        download = partial(huggingface_hub.hf_hub_download, self.repo_id, name, revision=self.commit, tqdm_class=_NoBar)
        advance(f"Downloading {name}", 0, None)
        path = network.request(self.repo_id, lambda token: download(token=token))
        advance(f"Downloading {name}", 1, None)
        return Path(path)

    def _record_revision(self, snapshot: Path) -> None:
        """Offline, the cache finds a branch's commit by this file. A download by commit does not write it."""
        ref = snapshot.parents[1] / "refs" / self._revision
        with suppress(OSError):  # A read-only cache is still usable.
            if self._revision != self.commit and not (ref.is_file() and ref.read_text() == self.commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.commit)

    def header(self, name: str) -> Header | None:
        """Fetch only the header of a safetensors file. None if the file is something else."""

        def parse(token: Token) -> Header | None:
            try:
                parsed = huggingface_hub.parse_safetensors_file_metadata(
                    self.repo_id, name, revision=self.commit, token=token
                )
            except errors.SafetensorsParsingError:
                return None
            # These count from the header's end, so they give a tensor's size, and not where to read it.
            places = {key: Place(tuple(tensor.shape), *tensor.data_offsets) for key, tensor in parsed.tensors.items()}
            return Header({key: tensor.dtype for key, tensor in parsed.tensors.items()}, parsed.metadata or {}, places)

        with self._explained(name):
            return network.request(self.repo_id, parse)

    def start_of(self, name: str, count: int) -> bytes:
        def read(token: Token) -> bytes:
            hub = huggingface_hub.HfFileSystem(token=token, skip_instance_cache=True)
            return hub.read_bytes(f"{self.repo_id}@{self.commit}/{name}", start=0, end=count)

        with self._explained(name):
            return network.request(self.repo_id, read)

    @contextmanager
    def _explained(self, name: str, but: type[Exception] = Error) -> Iterator[None]:
        try:
            yield
        except (Error, but):
            raise
        except errors.HFValidationError:
            raise Error(f"{self.repo_id} is neither a folder here nor a Hugging Face id. Check the spelling.") from None
        except errors.RevisionNotFoundError:
            raise Error(f"{self.repo_id} has no such branch, tag or commit. Check revision.") from None
        except errors.RemoteEntryNotFoundError:
            raise AbsentError(f"{self.repo_id} has no {name}. Copy the file's URL from its page again.") from None
        except Exception as error:
            if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise Error(f"Cannot write to {constants.HF_HUB_CACHE}. Set HF_HOME to a folder of yours.") from None
            reason = f"HTTP {status}" if (status := network.status_of(error)) else type(error).__name__
            raise HubError(
                f"Could not download {name} of {self.repo_id} ({reason})",
                "Check the connection and any proxy, then run this again.",
            ) from None


class _NoBar(tqdm):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"disable": True})


def is_cached(name: str, revision: str | None, file: str) -> bool:
    if not (address := parse_address(name, revision)):
        return False
    revision = pins.pin_of(address.repo_id, address.revision) or address.revision
    return isinstance(huggingface_hub.try_to_load_from_cache(address.repo_id, file, revision=revision), str)


def transformers_folder(name: str) -> Path:
    """A transformers model's folder: the one given, or that of its configs, tokenizer and safetensors in the cache."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    repository = Repository(Address(name, None, None), "config.json")
    folder = repository.download("config.json").parent
    for file in sorted(repository.files):
        if re.fullmatch(r"[^/]+\.(json|txt|jinja|model)|model[^/]*\.safetensors", file):
            repository.download(file)
    if not has_every_shard([path.name for path in folder.glob("*.safetensors")]):
        repository.require_listing()
    return folder


def has_every_shard(names: list[str]) -> bool:
    """Whether these files are a whole set of weights, as far as their names tell."""
    counts = [int(match[1]) for name in names if (match := re.search(r"-\d+-of-(\d+)", name))]
    return len(counts) >= counts[0] if counts else any(not name.endswith(".json") for name in names)
