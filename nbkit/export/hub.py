"""Uploading a run's exports to the Hugging Face Hub, with a model card and the gallery's images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, errors

from nbkit import network, runtime
from nbkit.adapters.lora_file import embeddings_beside
from nbkit.config.privacy import without_paths
from nbkit.errors import Error
from nbkit.events import say
from nbkit.export.files import write_export
from nbkit.export.kohya import embedding_files
from nbkit.export.model_card import model_card
from nbkit.export.result import Result
from nbkit.storage.samples import Sample, png_of


def push(result: Result, repo_id: str, private: bool) -> str:
    """Returns the repository's URL. The exports are written first, and stay whatever happens."""
    if result.run.read_only:
        return ""
    exports = {"diffusers": write_export(result, "diffusers", "fp32")}
    if not result.is_whole_model:
        exports["kohya"] = write_export(result, "kohya", "fp16")
    shown = [_public(sample) for sample in result.run.samples(result.history) if sample.step in (0, result.step)]
    pictures = {f"gallery/step-{sample.step:06}-{number}.png": sample for number, sample in enumerate(shown)}

    def upload(token: network.Token) -> str:
        api = huggingface_hub.HfApi(token=token)
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        if private and not api.model_info(url.repo_id).private:
            raise Error(f"{url.repo_id} exists, and is public. Choose another name, or pass private=False.")
        card = model_card(result, url.repo_id, {format: path.name for format, path in exports.items()}, pictures)
        contents: dict[str, Path | bytes] = {"README.md": card.encode(), **dict(_files(result, exports))}
        contents |= {path: png_of(sample) for path, sample in pictures.items()}
        operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(url.repo_id, operations, commit_message=f"Step {result.step}")
        return str(url)

    with _explained(repo_id, exports["diffusers"]):
        url = network.request(repo_id, upload)
    result.run.writer.flush()
    say(f"Pushed step {result.step} to {url}{', which is private.' if private else ''}")
    return url


def _public(sample: Sample) -> Sample:
    """A sample's text may hold a path of the user's."""
    private = ("prompt", "negative_prompt", "settings")
    return replace(sample, **{name: without_paths(getattr(sample, name)) for name in private})


def _files(result: Result, exports: dict[str, Path]) -> Iterator[tuple[str, Path]]:
    if (first := exports["diffusers"]).is_dir():
        yield from ((path.relative_to(first).as_posix(), path) for path in first.rglob("*") if path.is_file())
        return
    yield from ((path.name, path) for path in exports.values())
    if result.config.placeholders:
        yield embeddings_beside(first).name, embeddings_beside(first)
        yield from ((f"embeddings/{file.name}", file) for file in embedding_files(result, exports["kohya"]).values())


@contextmanager
def _explained(repo_id: str, kept: Path) -> Iterator[None]:
    """A server's own words are left out, because they may repeat the request."""
    try:
        yield
    except Exception as error:
        status = error.status if isinstance(error, network.HubError) else network.status_of(error)
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            cause = f"Hugging Face does not let you write to {repo_id}. Check the owner's name, and "
            cause += f"{runtime.how_to_give_a_token()}. It needs write access."
        elif isinstance(error, Error):
            cause = str(error)
        elif isinstance(error, errors.HFValidationError):
            cause = f'{repo_id!r} cannot name a repository. Give "name" or "owner/name", without spaces.'
        else:
            reason = status or type(error).__name__
            cause = f"The upload to {repo_id} failed ({reason}). Check the connection, and try again."
        raise Error(f"{cause} Nothing is lost: the export is in {kept.parent}.") from None
