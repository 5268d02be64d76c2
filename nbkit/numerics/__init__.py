"""Dtypes, quantized layers and the arithmetic of fp16."""

import nbkit.workarounds  # noqa: F401 (before any of diffusers' models)
