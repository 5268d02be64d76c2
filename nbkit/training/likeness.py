"""How much a sample looks like the user's images: the DreamBooth paper's DINO score, with DINOv2."""

from collections.abc import Sequence

import torch
import transformers
from PIL import Image

from nbkit.data.crops import without_ends
from nbkit.data.dataset import Example
from nbkit.errors import Error
from nbkit.events import tracked
from nbkit.loading.components import NO_REMOTE_CODE, quiet_transformers, without_progress_bars
from nbkit.loading.hub import transformers_folder

LIKENESS_MODEL = "facebook/dinov2-small"
MOST_REFERENCES, SIDE = 32, 256


class Likeness:
    """The model stays on the CPU, where it takes 90 MB."""

    def __init__(self, examples: Sequence[Example]) -> None:
        folder = transformers_folder(LIKENESS_MODEL)
        try:
            with quiet_transformers(), without_progress_bars():
                self._processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
                self._model = transformers.AutoModel.from_pretrained(folder, use_safetensors=True, **NO_REMOTE_CODE)
        except Exception as error:  # Those of each file's reader.
            raise Error(
                f"{LIKENESS_MODEL} cannot be loaded ({type(error).__name__}). Delete {folder.parent.parent}."
            ) from None
        references = sorted(examples, key=lambda example: example.picture_digest)[:MOST_REFERENCES]
        embeddings = [self._embedding(example.load(SIDE)) for example in tracked("Studying your images", references)]
        self._mean = torch.stack(embeddings).mean(dim=0)

    def of(self, image: Image.Image) -> float:
        """The mean cosine between its embedding and each of theirs."""
        return (self._embedding(image) @ self._mean).item()

    @torch.no_grad()
    def _embedding(self, image: Image.Image) -> torch.Tensor:
        pooled = self._model(**self._processor(images=without_ends(image), return_tensors="pt")).pooler_output[0]
        return torch.nn.functional.normalize(pooled, dim=0)
