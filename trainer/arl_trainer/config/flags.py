"""The values of flags. It imports no torch, so that `arl check-env` reads its options as `arl train` does."""

import tomllib
from collections.abc import Sequence
from typing import Any

from arl_trainer.core.errors import UsageError


def toml_value(text: str) -> Any:
    """As TOML where it is that, and otherwise as text."""
    try:
        return tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")["value"]
    except (ValueError, RecursionError):
        return text


def assign(table: Any, path: Sequence[str], value: Any) -> None:
    for part in path[:-1]:
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise UsageError(f"--{'.'.join(path)} cannot be set, since {part} is {table!r} and not a table.")
    table[path[-1]] = value
