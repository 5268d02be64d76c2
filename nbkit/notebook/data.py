"""`nbkit.read_data` and `nbkit.write_captions`. A notebook shows the dataset that they return as a preview."""

import os
from dataclasses import dataclass, field
from typing import Any

from nbkit.config import Config
from nbkit.config.schema import require_config
from nbkit.data import reading
from nbkit.data.dataset import Dataset


@dataclass(frozen=True, repr=False, kw_only=True)
class _PreviewedDataset(Dataset):
    _config: Config = field(compare=False)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """Where widgets cannot show, the contact sheet does."""
        from nbkit.notebook.parts import view_of
        from nbkit.notebook.preview import Preview

        return view_of(Preview(self, self._config).widget)


def read_data(config: Config) -> Dataset:
    """The images that `config` would train on, and what is wrong with them. Does not open the base model."""
    dataset = reading.read_data(config)
    return _PreviewedDataset(**vars(dataset), _config=config)


def write_captions(config: Config, model: str | os.PathLike[str] | None = None) -> Dataset:
    """Caption each image that has none, trigger first, and return the data as it then reads. None is overwritten.

    `model` is the hub id or the folder of a vision-language model or of a WD14 tagger, or "wd14" for the usual tagger.
    """
    from nbkit.captioning import write_missing_captions  # imports torch

    require_config(config)
    write_missing_captions(config, os.fspath(model) if model else None)
    return read_data(config)
