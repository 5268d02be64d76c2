"""Whether this machine can train a real model, and how to get one that can. It does not import torch."""

import os
import shutil
from pathlib import Path

from nbkit import demo
from nbkit.config import Config
from nbkit.errors import Error
from nbkit.storage import drive


def is_remote(model: str) -> bool:
    """Whether it would have to be downloaded."""
    return model != demo.NAME and not model.startswith(("/", ".", "~")) and "/" in model and not Path(model).exists()


def seems_to_have_a_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None


def how_to_get_a_gpu() -> str:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "Choose Settings > Accelerator > GPU T4, and press Run all."
    colab = "choose Runtime > Change runtime type > T4 GPU, and press Run all."
    return (
        colab[0].upper() + colab[1:] if drive.is_available() else f"Colab lends one for free: open this there, {colab}"
    )


def require_cpu_allowed(config: Config) -> None:
    if not config.allow_cpu:
        raise Error(
            f"There is no GPU here, and without one {config.model} takes days to train. No weights were downloaded. "
            f"{how_to_get_a_gpu()} To train on the CPU all the same, set allow_cpu. To look at a run or export it, "
            "use the review notebook, which needs no GPU."
        )
