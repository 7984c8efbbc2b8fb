"""Loads and calls a function of the user's own, named file.py:function or module:function."""

import pkgutil
import runpy
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from arl_trainer.core.errors import UsageError, suggest


def is_user_function(name: str) -> bool:
    return ":" in name


def load_afresh(names: list[str]) -> None:
    """Load those of the names that are the user's functions. They are kept, so an edit reaches only the next run."""
    _load.cache_clear()
    for name in filter(is_user_function, names):
        _load(name)


def call(name: str, argument: Any) -> Any:
    function = _load(name)
    try:
        return function(argument)
    except Exception as error:
        raise UsageError(f"{name} raised {_describe(error)}") from None


@cache
def _load(name: str) -> Callable[[Any], Any]:
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"The file of {name} does not exist. Paths start from {Path.cwd()}.")
    try:
        names = runpy.run_path(place) if place.endswith(".py") else vars(pkgutil.resolve_name(place))
    except Exception as error:
        raise UsageError(f"{place} cannot be imported: {_describe(error)}") from None
    if not callable(names.get(attribute)):
        functions = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no function {attribute!r}. {suggest(attribute, functions) * bool(functions)}")
    return names[attribute]


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__ and not frame.filename.startswith("<frozen ")]
    return "".join([*traceback.format_exception_only(error), *traceback.format_list(theirs[-6:])]).rstrip()
