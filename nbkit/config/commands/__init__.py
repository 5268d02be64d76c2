"""Reads a pasted diffusers training command into a Config, without running anything."""

from collections.abc import Mapping
from typing import Any

from nbkit.config.commands.arguments import Arguments
from nbkit.config.commands.draft import Draft
from nbkit.config.commands.invocation import find_invocation
from nbkit.config.commands.mapping import map_flags
from nbkit.config.commands.remarks import account_for_the_rest, note_differences
from nbkit.config.commands.resuming import map_resuming
from nbkit.config.commands.tokens import without_tokens
from nbkit.config.schema import Config
from nbkit.errors import Error


def read_command(text: str, overrides: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """The command's settings with the overrides applied, and short notes for the user."""
    if not isinstance(text, str):
        raise Error(f"A command is text, not a {type(text).__name__}. Paste it between r''' and '''.")
    try:
        config, notes = _read(text, overrides)
        return config, [without_tokens(note) for note in notes]
    except Error as error:
        message = without_tokens(str(error))
    # Raised out here, so that the unredacted error is not chained to it.
    raise Error(message)


def _read(text: str, overrides: Mapping[str, Any]) -> tuple[Config, list[str]]:
    draft = Draft(Arguments(find_invocation(text)), overrides)
    map_flags(draft)
    map_resuming(draft)
    account_for_the_rest(draft)
    config = draft.finish()
    note_differences(draft, config)
    return config, draft.notes
