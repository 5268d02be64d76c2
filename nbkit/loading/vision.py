"""The small models that look at photos. They run on the CPU, in fp32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from nbkit.errors import Error
from nbkit.loading.components import quiet_transformers, without_progress_bars
from nbkit.loading.hub import transformers_folder

# ImageNet's, which DINOv2 and SAM both expect.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@contextmanager
def loading(name: str) -> Iterator[Path]:
    """Downloads a transformers model, gives its folder, and explains a failure to load it."""
    folder = transformers_folder(name)
    try:
        with quiet_transformers(), without_progress_bars():
            yield folder
    except Exception as error:  # Those of each file's reader.
        raise Error(f"{name} cannot be loaded ({type(error).__name__}). Delete {folder.parent.parent}.") from None


def square_pixels(images: Sequence[Image.Image], side: int) -> torch.Tensor:
    """Whole images, squeezed into squares. SAM 2's own processor would need torchvision."""
    squares = np.stack([np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)) for image in images])
    return torch.from_numpy((squares / 255 - _MEAN) / _STD).float().permute(0, 3, 1, 2)
