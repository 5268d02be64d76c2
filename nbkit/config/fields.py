"""The schema as the form, the flags and the docs need it. Run as a module, it prints `docs/settings.md`."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from nbkit.config.schema import Config, about
from nbkit.config.validation import MOST_CHARACTERS, MOST_IMAGES_A_STEP, MOST_ITEMS, MOST_PROMPTS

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
    # The JSON Schema type of an array's items.
    item_kind: str | None = None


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
        limits=tuple(f"{sign} {_number(schema[key])}" for key, sign in _LIMITS.items() if key in schema),
        required=declared.is_required(),
        default=None if declared.is_required() else declared.default,
        takes_several=any(each["type"] == "array" for each in (schema, *alternatives)),
        item_kind=schema.get("items", {}).get("type"),
    )


def _number(limit: float) -> str:
    return f"{limit:,}" if isinstance(limit, int) and 10_000 <= limit < 10**9 else f"{limit:g}"


_INTRODUCTION = f"""\
# Settings

Each setting is an argument of `nbkit.Config`, a line of a TOML file, a field of the form, and a flag of
`python -m nbkit train` (`--learning-rate 1e-4`). Where no default is shown and the meaning names none, it
[depends on the model](models.md#defaults). "If changed" says what another value does to
[a started run](run-folder.md#changes-between-cells).

A text has at most {MOST_CHARACTERS:,} characters, a list {MOST_ITEMS:,} items, and `sample_prompts` {MOST_PROMPTS:,}.
`batch_size` times `accumulation` is at most {MOST_IMAGES_A_STEP:,}. The limit of `steps` holds for those that `epochs`
makes too.

"UNets" and "Flow models" are the two kinds of [model](models.md). `make docs` generates this page from
`nbkit/config/schema.py`.
"""
_KINDS = {"string": "text", "array": "list of text", "boolean": "true or false"}


def settings_page() -> str:
    lines = [_INTRODUCTION]
    for group, fields in fields_by_group().items():
        lines += [f"## {group}\n", "| Setting | Default | Values | Meaning | If changed |", "| --- " * 5 + "|"]
        lines += [*map(_row, fields), ""]
    return "\n".join(lines)


def _row(field: Field) -> str:
    if field.required:
        default = "required"
    elif field.default in (None, ()):
        default = ""
    else:
        default = f"`{field.default}`"
    values = [f"`{choice}`" for choice in field.choices] or [_KINDS.get(field.kind, field.kind), *field.limits]
    if field.item_kind == "number":
        values = ["list of numbers"]
    if field.takes_several and field.kind != "array":
        values.append("or a list")
    return f"| `{field.name}` | {default} | {', '.join(values)} | {field.help} | {about(field.name).on_resume} |"


if __name__ == "__main__":
    print(settings_page(), end="")
