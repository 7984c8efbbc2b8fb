"""Describes every key, for `arl train --help` and for docs/config.md, which `make docs` writes."""

import textwrap
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from arl_trainer.config.presets import DEFAULT_PRESET, preset_values
from arl_trainer.config.schema import KEYS, SECTIONS
from arl_trainer.core.formats import FREE_KEYS
from arl_trainer.core.tables import markdown_table

HELP_WIDTH = 94
HELP_INDENT = " " * 6
OPENING = """\
# Config keys

Each is a key of its section in a TOML file, and a flag: `--section.key value`. A key marked ↻ may change when a run
resumes. The defaults of `[algorithm]` are those of `sampo`, and [other presets](algorithms.md#presets) have their own.
`make docs` writes this page from the schema.
"""


def as_help() -> str:
    """Every key as a flag, with its choices, its default and its meaning."""
    lines = []
    for key, field in KEYS.items():
        usage = f"--{key}"
        if choices := _choices(field):
            usage += f" {'|'.join(choices)}"
        if default := _default(key, field):
            usage += f"  (default {default})"
        lines.append(usage)
        lines.append(textwrap.indent(textwrap.fill(_meaning(field), HELP_WIDTH), HELP_INDENT))
    return "\n".join(lines)


def as_markdown() -> str:
    """The text of docs/config.md: one table for each section."""
    parts = [OPENING]
    for section in SECTIONS:
        rows = [["Key", "Default", "Meaning"]]
        rows += [_markdown_row(key, field) for key, field in KEYS.items() if key.startswith(f"{section}.")]
        parts.append(f"## `[{section}]`\n\n{markdown_table(rows)}\n")
    return "\n".join(parts)


def _markdown_row(key: str, field: FieldInfo) -> list[str]:
    name = f"`{key.partition('.')[2]}`"
    if key.startswith(FREE_KEYS):
        name += " ↻"

    default = _default(key, field)
    if default:
        default = f"`{default}`"
    elif field.is_required():
        default = "required"

    meaning = _meaning(field).replace("<", "&lt;")
    if choices := _choices(field):
        listed = ", ".join(f"`{choice}`" for choice in choices)
        meaning += f" One of {listed}."
    return [name, default, meaning]


def _meaning(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def _choices(field: FieldInfo) -> tuple[str, ...]:
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def _default(key: str, field: FieldInfo) -> str:
    """As a user would write it, or "" if there is none to show."""
    if field.is_required():  # the keys of [algorithm] are, since a preset fills them in
        value = preset_values(DEFAULT_PRESET).get(key.removeprefix("algorithm."), "")
    elif field.default in (None, {}, []):
        value = ""
    else:
        value = field.default
    return value if isinstance(value, str) else str(value).lower()


if __name__ == "__main__":
    print(as_markdown(), end="")
