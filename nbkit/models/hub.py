"""A Hugging Face repository, downloaded one needed file at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from nbkit.errors import Error

INDEX = "model_index.json"

_LOG_IN = "give a read token: run `hf auth login`, or in Colab add a secret named HF_TOKEN"


class Repository:
    def __init__(self, repo_id: str) -> None:
        self.repo_id = repo_id
        # A gated repository refuses even this small file, so the refusal costs no download.
        with self._explained(INDEX):
            self.folder = Path(huggingface_hub.hf_hub_download(repo_id, INDEX)).parent
        self.commit = self.folder.name

    def files(self) -> set[str] | None:
        """Every file's name, or None when the Hub is out of reach and the cache must do."""
        try:
            return {file.rfilename for file in huggingface_hub.model_info(self.repo_id).siblings or []}
        except Exception:  # The HTTP client, and so its exceptions, differ between huggingface_hub versions.
            return None

    def download(self, name: str) -> None:
        with self._explained(name):
            huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.commit)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise Error(
                f"{self.repo_id} is gated. Accept its terms at https://huggingface.co/{self.repo_id}, then {_LOG_IN}."
            ) from None
        except errors.RepositoryNotFoundError:
            raise Error(
                f"{self.repo_id} is neither a folder here nor a model that Hugging Face shows you. "
                f"Check the spelling. If the model is private, {_LOG_IN}."
            ) from None
        except errors.RemoteEntryNotFoundError:
            raise Error(
                f"{self.repo_id} has no {name}, so it is not a whole model in diffusers' format. "
                "If it is a LoRA or a single checkpoint, give the diffusers version of its base model."
            ) from None
        except Exception as error:
            raise Error(
                f"Could not download {name} of {self.repo_id} ({type(error).__name__}). Check the connection and "
                "the free disk space, then run this again. A token must be allowed to read gated repositories."
            ) from error
