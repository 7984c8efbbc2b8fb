"""Checks that the host library is one that the adapter knows. Adapters patch private names, which may change."""

import importlib.metadata
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from packaging.version import Version  # every host depends on it


@cache
def require_version(package: str, *, at_least: str, below: str) -> None:
    """A pre-release or a development build counts as the release that it leads to."""
    installed = importlib.metadata.version(package)
    release = Version(Version(installed).base_version)
    if not Version(at_least) <= release < Version(below):
        raise RuntimeError(f"{package} is {installed}, but this adapter needs {package}>={at_least},<{below}.")


def require_parameters(function: Callable[..., Any], names: str, *, exactly: bool = True) -> None:
    """The function must take these parameters, named with spaces between. Unless `exactly`, more may follow."""
    found = list(inspect.signature(function).parameters)
    wanted = names.split()
    compared = found if exactly else found[: len(wanted)]
    if compared != wanted:
        raise RuntimeError(
            f"{function.__module__}.{function.__qualname__} takes ({', '.join(found)}), but this adapter was written "
            f"for ({', '.join(wanted)}). Install the host's version that docs/kernels.md names."
        )
