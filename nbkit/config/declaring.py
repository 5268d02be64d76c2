"""The means of declaring a setting."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

Policy = Literal["applies", "refused", "ignored"]
Kind = Literal["SD and SDXL", "FLUX"]


@dataclass(frozen=True)
class About:
    """What a setting declares beside its type, range and default."""

    group: str
    help: str
    # What another value does to a run that has begun.
    on_resume: Policy
    # Whether it has any effect, given the whole Config.
    when: Callable[[Any], bool]
    # The one kind of model that it is for, if it is.
    only: Kind | None


def setting(
    default: Any,
    group: str,
    help: str,
    *,
    on_resume: Policy = "applies",
    when: Callable[[Any], bool] = lambda _: True,
    only: Kind | None = None,
    **limits: Any,
) -> Any:
    field = Field(default, **limits)
    field.metadata.append(About(group, f"{only}: {help}" if only else help, on_resume, when, only))
    return field


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def without_secrets(location: str) -> str:
    """A pasted URL can hold a token, in its query or before its host, and settings are stored and shown."""
    if "://" not in location:
        return location
    url = urlsplit(location)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _one_as_itself(value: object) -> object:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


OneOrMany = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Location = Annotated[Name, BeforeValidator(_path_as_text), AfterValidator(without_secrets)]
Locations = Annotated[Location | Annotated[tuple[Location, ...], Field(min_length=1)], BeforeValidator(_one_as_itself)]
Count = Annotated[int, Field(ge=1, le=10_000)]
Counts = Annotated[Count | Annotated[tuple[Count, ...], Field(min_length=1)], BeforeValidator(_one_as_itself)]
Texts = Annotated[tuple[str, ...], OneOrMany]
Words = Annotated[tuple[Name, ...], OneOrMany]
Names = Annotated[Words, Field(min_length=1)]
