"""DINOv2's view of images, in which those of one subject lie close together."""

from typing import NamedTuple

import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from nbkit.data.crops import without_ends
from nbkit.data.vision_models import EMBEDDING_MODEL
from nbkit.loading.components import NO_REMOTE_CODE
from nbkit.loading.vision import loading, square_pixels

# No image needs to be loaded with a longer short side than this.
SIDE = 256
# An image is seen as this many patches each way.
GRID = 16


class Subject(NamedTuple):
    # GRID x GRID, and true where it is. It is a rough outline, with a margin.
    patches: torch.Tensor
    # Of unit length. Unlike an image's embedding, it hardly changes with the background.
    embedding: torch.Tensor


class Embedder:
    """The model stays on the CPU, where it takes 90 MB. Raises an Error if it cannot be had."""

    def __init__(self) -> None:
        with loading(EMBEDDING_MODEL) as folder:
            self._processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            self._model = transformers.AutoModel.from_pretrained(folder, use_safetensors=True, **NO_REMOTE_CODE)

    @torch.no_grad()
    def embed(self, image: Image.Image) -> torch.Tensor:
        """Of unit length."""
        inputs = self._processor(images=without_ends(image), return_tensors="pt")
        return normalize(self._model(**inputs).pooler_output[0], dim=0)

    @torch.no_grad()
    def subject(self, image: Image.Image) -> Subject:
        """What differs most from the image's top and sides. A portrait's subject often fills the bottom edge."""
        pixels = square_pixels([image], GRID * self._model.config.patch_size)
        features = normalize(self._model(pixel_values=pixels).last_hidden_state[0, 1:], dim=1).view(GRID, GRID, -1)
        edges = torch.cat([features[0], features[1:, 0], features[1:, -1]]).mean(dim=0)
        difference = -(features @ edges)
        least, most = difference.aminmax()
        core = features[difference >= least.lerp(most, 0.75)].mean(dim=0)
        rest = features[difference <= least.lerp(most, 0.5)].mean(dim=0)
        return Subject(_upper_cluster(features @ (core - rest)), normalize(core, dim=0))


def _upper_cluster(values: torch.Tensor) -> torch.Tensor:
    """k-means with two clusters. Nothing is in the upper one if the values are all equal."""
    threshold = values.mean()
    for _ in range(10):
        threshold = (values[values > threshold].mean() + values[values <= threshold].mean()) / 2
    return values > threshold
