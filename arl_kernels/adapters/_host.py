"""Checks that a host is one the adapter knows. Most seams are private names, which a release may change."""

import importlib.metadata
import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def require_version(package: str, first: tuple[int, ...], beyond: tuple[int, ...]) -> None:
    installed = importlib.metadata.version(package)
    if not first <= tuple(int(number) for number in re.findall(r"\d+", installed)[:3]) < beyond:
        low, high = (".".join(map(str, bound)) for bound in (first, beyond))
        raise RuntimeError(f"{package} is {installed}, but this adapter needs {package}>={low},<{high}.")


def require_parameters(function: Callable[..., Any], names: str, *, exactly: bool = True) -> None:
    found, wanted = list(inspect.signature(function).parameters), names.split()
    if (found if exactly else found[: len(wanted)]) != wanted:
        raise RuntimeError(
            f"{function.__module__}.{function.__qualname__} takes ({', '.join(found)}), but this adapter was written "
            f"for ({', '.join(wanted)}). Install the host's version that docs/kernels.md names."
        )
