"""Prints `docs/settings.md`. Run `make docs` after changing the schema."""

from nbkit.config.fields import Field, fields_by_group
from nbkit.config.schema import about

_INTRODUCTION = """\
# Settings

Each setting is an argument of `nbkit.Config`, a line of a TOML file, a field of the form, and a flag of
`python -m nbkit train` (`--learning-rate 1e-4`). Where no default is shown and the meaning names none, it
[depends on the model](models.md#defaults). "If changed" says what another value does to
[a run that has begun](run-folder.md#changes-between-cells).

`make docs` generates this page from `nbkit/config/schema.py`.
"""
_KINDS = {"string": "text", "array": "list of text", "boolean": "true or false"}


def settings_page() -> str:
    lines = [_INTRODUCTION]
    for group, fields in fields_by_group().items():
        lines += [f"## {group}\n", "| Setting | Default | Values | Meaning | If changed |", "| --- " * 5 + "|"]
        lines += [*map(_row, fields), ""]
    return "\n".join(lines)


def _row(field: Field) -> str:
    default = "required" if field.required else "" if field.default in (None, ()) else f"`{field.default}`"
    values = [f"`{choice}`" for choice in field.choices] or [_KINDS.get(field.kind, field.kind), *field.limits]
    values += ["or a list"] * (field.takes_several and field.kind != "array")
    return f"| `{field.name}` | {default} | {', '.join(values)} | {field.help} | {about(field.name).on_resume} |"


if __name__ == "__main__":
    print(settings_page(), end="")
