"""The schema in the shape that the form, the flags and the docs need."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from nbkit.config.schema import Config, about

_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


@dataclass(frozen=True)
class Field:
    name: str
    help: str
    kind: str  # a JSON Schema type: string, integer, number, boolean or array
    choices: tuple[str, ...]
    limits: tuple[str, ...]
    required: bool
    default: Any
    # Whether it takes one value of that kind, or a list of them.
    takes_several: bool


def fields_by_group() -> dict[str, list[Field]]:
    schemas = Config.model_json_schema()["properties"]
    return {
        group: [_field(name, schemas[name]) for name in names]
        for group, names in groupby(Config.model_fields, key=lambda name: about(name).group)
    }


def _field(name: str, schema: dict[str, Any]) -> Field:
    declared = Config.model_fields[name]
    schema, *alternatives = schema.get("anyOf", [schema])
    return Field(
        name=name,
        help=about(name).help,
        kind=schema["type"],
        choices=(schema["const"],) if "const" in schema else tuple(schema.get("enum", ())),
        limits=tuple(f"{sign} {schema[key]:g}" for key, sign in _LIMITS.items() if key in schema),
        required=declared.is_required(),
        default=None if declared.is_required() else declared.default,
        takes_several=any(each["type"] == "array" for each in (schema, *alternatives)),
    )
