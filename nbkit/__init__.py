"""Fine-tune diffusion models from a notebook, and carry on after a disconnect."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbkit.config import Config
from nbkit.errors import Error

if TYPE_CHECKING:
    from nbkit.combining import merge_loras, resize_lora
    from nbkit.pipeline import load_pipeline
    from nbkit.review import Review
    from nbkit.trainer import Trainer
    from nbkit.ui.data import read_data, write_captions
    from nbkit.ui.drive import connect_drive, flush_drive
    from nbkit.ui.form import Form

__all__ = [
    "Config",
    "Error",
    "Form",
    "Review",
    "Trainer",
    "connect_drive",
    "flush_drive",
    "load_pipeline",
    "merge_loras",
    "read_data",
    "resize_lora",
    "write_captions",
]

# Imported on first use, so that the form shows without waiting for torch.
_MODULES = {
    "Form": "ui.form",
    "Review": "review",
    "Trainer": "trainer",
    "connect_drive": "ui.drive",
    "flush_drive": "ui.drive",
    "load_pipeline": "pipeline",
    "merge_loras": "combining",
    "read_data": "ui.data",
    "resize_lora": "combining",
    "write_captions": "ui.data",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nbkit' has no attribute {name!r}")
    return getattr(import_module(f"nbkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
