"""DINOv2's view of images, in which those of one subject lie close together."""

from collections.abc import Sequence

import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from nbkit.data.crops import without_ends
from nbkit.loading.components import NO_REMOTE_CODE
from nbkit.loading.vision import loading

EMBEDDING_MODEL = "facebook/dinov2-small"
# No image needs to be loaded with a longer short side than this.
SIDE = 256


class Embedder:
    """The model stays on the CPU, where it takes 90 MB. Raises an Error if it cannot be had."""

    def __init__(self) -> None:
        with loading(EMBEDDING_MODEL) as folder:
            self._processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            self._model = transformers.AutoModel.from_pretrained(folder, use_safetensors=True, **NO_REMOTE_CODE)

    @torch.no_grad()
    def embed(self, images: Sequence[Image.Image]) -> torch.Tensor:
        """A row of unit length for each image. They pass through the model as one batch."""
        inputs = self._processor(images=[*map(without_ends, images)], return_tensors="pt")
        return normalize(self._model(**inputs).pooler_output, dim=1)
