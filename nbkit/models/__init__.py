"""Finding, loading and adapting models."""

from nbkit.models.workarounds import ignore_broken_xformers

ignore_broken_xformers()
