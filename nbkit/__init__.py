"""Fine-tune diffusion models from a notebook, and carry on after a disconnect."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbkit import events, runtime
from nbkit.config import Config
from nbkit.errors import Error

if TYPE_CHECKING:
    from nbkit.export.combining import merge_loras, resize_lora
    from nbkit.notebook.data import read_data, write_captions
    from nbkit.notebook.form import Form
    from nbkit.notebook.hub import connect_hub
    from nbkit.notebook.review import Review
    from nbkit.pipeline import load_pipeline
    from nbkit.storage.places import connect_drive, flush_drive
    from nbkit.trainer import Trainer

__all__ = [
    "Config",
    "Error",
    "Form",
    "Review",
    "Trainer",
    "connect_drive",
    "connect_hub",
    "flush_drive",
    "load_pipeline",
    "merge_loras",
    "read_data",
    "resize_lora",
    "write_captions",
]

# Imported on first use, so that the form shows without waiting for torch.
_MODULES = {
    "Form": "notebook.form",
    "Review": "notebook.review",
    "Trainer": "trainer",
    "connect_drive": "storage.places",
    "connect_hub": "notebook.hub",
    "flush_drive": "storage.places",
    "load_pipeline": "pipeline",
    "merge_loras": "export.combining",
    "read_data": "notebook.data",
    "resize_lora": "export.combining",
    "write_captions": "notebook.data",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nbkit' has no attribute {name!r}")
    return getattr(import_module(f"nbkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _show(event: object) -> None:
    import_module("nbkit.notebook.display" if runtime.notebook_shell() else "nbkit.terminal").show_event(event)


events.listen(_show)
