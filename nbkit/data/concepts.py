"""Moved to reading.py."""

from nbkit.data.reading import concepts_of as concepts_of
