"""Settings: their schema, their defaults for each model, and their file format."""

from nbkit.config.schema import Config

__all__ = ["Config"]
