"""`nbkit.write_captions`: the captioner, with the display that suits where it runs."""

import os

from nbkit.config.schema import Config, require_config
from nbkit.data.dataset import Dataset
from nbkit.data.reading import read_data
from nbkit.training.captioning import write_missing_captions
from nbkit.ui.screen import screen


def write_captions(config: Config, model: str | os.PathLike[str] | None = None) -> Dataset:
    """Caption each image that has none, trigger first, and return the data as it then reads. None is overwritten.

    `model` is the hub id or the folder of a vision-language model.
    """
    require_config(config)
    write_missing_captions(config, os.fspath(model) if model else None, screen())
    return read_data(config)
