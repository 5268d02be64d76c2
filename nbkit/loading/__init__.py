"""Finding a model's files, and loading its weights."""

import nbkit.workarounds  # noqa: F401 (before any of diffusers' models)
