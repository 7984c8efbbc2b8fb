"""Loads and calls a function of the user's own, named file.py:function or module:function."""

import importlib
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from arl_envs import user_code
from arl_trainer.core.errors import Outage, UsageError, suggest
from arl_trainer.core.outages import is_outage

_FRAMES_SHOWN = 6
_LOADER_FILES = (__file__, user_code.__file__, importlib.__file__)


def is_user_function(name: str) -> bool:
    return ":" in name


def load_afresh(names: list[str]) -> None:
    """Load those of the names that are the user's functions. They are kept, so an edit reaches only the next run."""
    _load.cache_clear()
    for name in filter(is_user_function, names):
        _load(name)


def call(name: str, argument: Any) -> Any:
    """Call the function. If it raises, the error shows the user's own lines."""
    function = _load(name)
    try:
        return function(argument)
    except Exception as error:
        kind = Outage if is_outage(error) else UsageError
        raise kind(f"{name} raised {_describe(error)}") from None


@cache
def _load(name: str) -> Callable[[Any], Any]:
    place, _, function_name = name.rpartition(":")
    if user_code.is_missing_file(place):
        raise UsageError(f"The file of {name} does not exist. Paths start from {Path.cwd()}.")
    try:
        members = vars(user_code.load_module(place, private=True))
    except Exception as error:
        raise UsageError(f"{place} cannot be imported: {_describe(error)}") from None
    if not callable(members.get(function_name)):
        functions = [key for key, value in members.items() if callable(value) and not key.startswith("_")]
        hint = suggest(function_name, functions) if functions else ""
        raise UsageError(f"{place} has no function {function_name!r}. {hint}")
    return members[function_name]


def _describe(error: Exception) -> str:
    """The error, and the last frames of its traceback without those of the loader."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_loader(frame.filename)]
    lines = traceback.format_exception_only(error) + traceback.format_list(frames[-_FRAMES_SHOWN:])
    return "".join(lines).rstrip()


def _is_loader(file: str) -> bool:
    return file in _LOADER_FILES or file.startswith("<frozen ")
