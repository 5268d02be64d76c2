"""Finding, loading and adapting models."""

from nbkit.models.workarounds import ignore_broken_xformers, quiet_optional_kernels

quiet_optional_kernels()
ignore_broken_xformers()
