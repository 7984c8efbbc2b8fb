"""Describes every key, for `arl train --help` and for docs/config.md, which `make docs` writes."""

import textwrap
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from arl_trainer.config.presets import preset_values
from arl_trainer.config.schema import KEYS, SECTIONS
from arl_trainer.core.formats import FREE_KEYS

OPENING = """\
# Config keys

Each is a key of its section in a TOML file, and a flag: `--section.key value`. A key marked ↻ may change when a run
resumes. The defaults of `[algorithm]` are those of `sampo`, and [other presets](algorithms.md#presets) have their own.
`make docs` writes this page from the schema.
"""


def as_help() -> str:
    lines = []
    for key, field in KEYS.items():
        default = _default(key, field)
        lines.append(f"--{key} {'|'.join(_choices(field))}".rstrip() + f"  (default {default})" * bool(default))
        lines.append(textwrap.indent(textwrap.fill(_meaning(field), 94), " " * 6))
    return "\n".join(lines)


def as_markdown() -> str:
    lines = [OPENING]
    for section in SECTIONS:
        lines += [f"## `[{section}]`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in KEYS.items():
            if key.startswith(f"{section}."):
                name = f"`{key.partition('.')[2]}`" + " ↻" * key.startswith(FREE_KEYS)
                default = _default(key, field)
                choices = ", ".join(f"`{choice}`" for choice in _choices(field))
                meaning = _meaning(field).replace("<", "&lt;") + f" One of {choices}." * bool(choices)
                lines.append(
                    f"| {name} | {f'`{default}`' if default else 'required' * field.is_required()} | {meaning} |"
                )
        lines.append("")
    return "\n".join(lines)


def _meaning(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def _choices(field: FieldInfo) -> tuple[str, ...]:
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        value = preset_values("sampo").get(key.removeprefix("algorithm."), "")
    else:
        value = "" if field.default in (None, {}, []) else field.default
    return value if isinstance(value, str) else str(value).lower()


if __name__ == "__main__":
    print(as_markdown(), end="")
