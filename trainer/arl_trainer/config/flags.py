"""Reads `--section.key value` flags. It imports no torch, so that `arl check-env` can use it as `arl train` does."""

import tomllib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from arl_trainer.core.errors import UsageError


@dataclass(frozen=True, slots=True, kw_only=True)
class Flag:
    written: str  # the argument as the user typed it
    path: list[str]  # its dotted name, in parts
    text: str | None  # None if no value follows


def parse_flags(arguments: Sequence[str], *, prefix: str = "--") -> Iterator[Flag | str]:
    """Yield a Flag for each `--name value` or `--name=value` that starts with `prefix`, and other words as they are."""
    remaining = deque(arguments)
    while remaining:
        argument = remaining.popleft()
        if not argument.startswith(prefix):
            yield argument
            continue
        name, equals, attached = argument.removeprefix("--").partition("=")
        if equals:
            text = attached
        elif remaining and not remaining[0].startswith("--"):
            text = remaining.popleft()
        else:
            text = None
        yield Flag(written=argument, path=name.replace("-", "_").split("."), text=text)


def toml_value(text: str) -> Any:
    """The value that the text spells in TOML, or the text itself if it is not TOML. True and False count too."""
    literal = text.lower() if text.lower() in ("true", "false") else text
    try:
        return tomllib.loads(f"value = {literal}")["value"]
    except (ValueError, RecursionError):
        return text


def assign(table: Any, path: Sequence[str], value: Any) -> None:
    """Set a value in nested tables, and make those on the way that are missing."""
    for part in path[:-1]:
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise UsageError(f"--{'.'.join(path)} cannot be set, since {part} is {table!r} and not a table.")
    table[path[-1]] = value
