"""Which file a Civitai page or download link stands for, from Civitai's API."""

import re
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from nbkit.errors import Error
from nbkit.loading import web
from nbkit.storage.headers import PICKLE

Kind = Literal["model", "vae", "encoder", "lora", "zip"]

_ADAPTERS = ("lora", "locon", "dora", "lycoris")
# The types of page that can offer each kind of file. A checkpoint's may also have its VAE.
_PAGES = {"model": ("checkpoint",), "vae": ("vae", "checkpoint"), "lora": _ADAPTERS}
_WANTED = {"model": "a base model", "vae": "a VAE", "lora": "a LoRA"}


@dataclass(frozen=True)
class Offer:
    url: str
    name: str = ""
    sha256: str | None = None
    version: str = ""
    # Civitai's name for the model's family.
    base_model: str = ""


def offer_at(link: str, kind: Kind, version: str = "", sha256: str | None = None) -> Offer:
    """`version` and `sha256` are those that a run has pinned."""
    url = urlsplit(link)
    query, api = dict(parse_qsl(url.query)), f"https://{url.netloc}/api/v1"
    if not (match := re.match(r"/(api/download/|api/v1/model-versions/)?(?:models/)?(\d+)(/|$)", url.path)):
        raise Error(f"{link} is no model's page. Give one like https://civitai.com/models/123, or its download link.")
    try:
        version = version or (match[2] if match[1] else query.get("modelVersionId", ""))
        if not version.isdecimal():
            versions = _ask(f"{api}/models/{match[2]}", link)["modelVersions"]
            version = str(next(each["id"] for each in versions if each.get("status", "Published") == "Published"))
        described = _ask(f"{api}/model-versions/{version}", link)
        _require_kind(link, kind, described.get("model") or {})
        file = _chosen(link, kind, described.get("files") or [], query, sha256)
        return Offer(file["downloadUrl"], file["name"], _sha256_of(file), version, described.get("baseModel") or "")
    except (StopIteration, ValueError, LookupError, TypeError, AttributeError):
        raise Error(f"Civitai lists no published file for {link}. Check the link in a browser.") from None


def _ask(url: str, link: str) -> Any:
    def ask() -> Any:
        with web.get(url, link) as response:
            return response.json()

    return web.retried(link, ask)


def _require_kind(link: str, kind: Kind, model: dict[str, Any]) -> None:
    if not (found := str(model.get("type") or "")) or found.lower() in _PAGES.get(kind, [found.lower()]):
        return
    remedy = "Choose another."
    if found.lower() in _ADAPTERS:
        remedy = "Set model to the one that it was trained on. To train it further, give it as start_from."
    elif found.lower() in ("checkpoint", "vae"):
        remedy = f"Give it as {'vae' if found.lower() == 'vae' else 'model'}."
    raise Error(f"{link} offers a {found:.30}, not {_WANTED[kind]}. Nothing was downloaded. {remedy}")


def _chosen(link: str, kind: Kind, files: list[Any], query: dict[str, str], sha256: str | None) -> dict[str, Any]:
    """A version has several: in full and pruned, in fp16 and fp32, as a pickle, and its VAE or training data."""
    if pinned := [file for file in files if sha256 and _sha256_of(file) == sha256]:
        return pinned[0]

    def facts(file: dict[str, Any]) -> dict[str, str]:
        return {key: str(value).lower() for key, value in {**(file.get("metadata") or {}), **file}.items()}

    asked = {key: query[key].lower() for key in ("type", "format", "size", "fp") if key in query}
    files = [file for file in files if asked.items() <= facts(file).items()] or files
    if kind == "zip":
        return [file for file in files if file["name"].lower().endswith(".zip")][0]  # noqa: RUF015 (none is an IndexError)
    weights = [file for file in files if facts(file).get("type") not in ("training data", "config", "archive")]
    of_kind = [file for file in weights if (facts(file).get("type") == "vae") == (kind == "vae")] or weights
    best = max(of_kind, key=lambda file: (_is_safe(file), bool(file.get("primary"))))
    if not _is_safe(best):
        raise Error(f"The file of {link} {PICKLE} Nothing was downloaded.")
    return best


def _is_safe(file: dict[str, Any]) -> bool:
    return file["name"].lower().endswith((".safetensors", ".sft", ".gguf"))


def _sha256_of(file: dict[str, Any]) -> str | None:
    sha256 = str((file.get("hashes") or {}).get("SHA256")).lower()
    return sha256 if re.fullmatch("[0-9a-f]{64}", sha256) else None
