"""The models that look at the photos, and whether one can be had. Asking imports no torch."""

import huggingface_hub

EMBEDDING_MODEL, SEGMENTATION_MODEL = "facebook/dinov2-small", "facebook/sam2.1-hiera-tiny"
_WEIGHTS = "model.safetensors"
_SECONDS_TO_ANSWER = 3


def is_downloaded(name: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(name, _WEIGHTS), str)


def is_on_offer(name: str) -> bool:
    """Asks the Hub once, where a download would retry for a minute."""
    try:
        url = huggingface_hub.hf_hub_url(name, _WEIGHTS)
        return bool(huggingface_hub.get_hf_file_metadata(url, token=False, timeout=_SECONDS_TO_ANSWER).commit_hash)
    except Exception:  # The HTTP client, and so its errors, differ between versions.
        return False
