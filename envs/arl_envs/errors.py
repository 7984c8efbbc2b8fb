"""The error for a wrong setting, and the checks that raise it."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class SetupError(ValueError):
    """The environment's name, data or options are wrong."""


def require(holds: bool, option: str, value: Any, wanted: str) -> None:
    """Refuse an option unless `holds`. `wanted` completes the sentence "it must be ..."."""
    if not holds:
        raise SetupError(f"The environment's option {option} is {value!r}, but must be {wanted}.")


def require_integer(option: str, value: Any, low: int, high: int) -> None:
    require(type(value) is int and low <= value <= high, option, value, f"a whole number from {low} to {high}")


def require_boolean(option: str, value: Any) -> None:
    require(isinstance(value, bool), option, value, "true or false")


def require_choice(option: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    require(value in choices, option, value, " or ".join(choices))


def parse_choices(option: str, value: str | Sequence[str], choices: Iterable[str]) -> list[str]:
    """Read an option that names one or more of `choices`, as a list or as one string with commas."""
    choices = list(choices)
    wanted = f"one or more of: {', '.join(choices)}"
    given = value.split(",") if isinstance(value, str) else value
    require(isinstance(given, list | tuple) and len(given) > 0, option, value, wanted)
    names = [str(name).strip() for name in given]
    require(all(name in choices for name in names), option, value, wanted)
    return names


def suggest(word: str, known: Iterable[str], *, quoted: bool = False) -> str:
    """A sentence for an error message, with the known word that is closest to a mistyped one, or with all of them."""
    known = list(known)
    if not known:
        return "There are none."
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if not matches:
        return f"Choose from: {', '.join(known)}."
    closest = by_lower_case[matches[0]]
    return f"Did you mean {closest!r}?" if quoted else f"Did you mean {closest}?"
