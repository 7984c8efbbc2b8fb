"""Text environments with Gymnasium's API. docs/environments.md describes each, and docs/own-environment.md yours."""

import importlib
from typing import TYPE_CHECKING, Any

from arl_envs import errors as errors

if TYPE_CHECKING:
    from arl_envs.registry import make
    from arl_envs.sandbox import run_python

__all__ = ["make", "run_python"]
_MODULES = {"make": "arl_envs.registry", "run_python": "arl_envs.sandbox"}


def __getattr__(name: str) -> Any:
    """Import at first use, so that `arl --help` can use `arl_envs.errors` without loading Gymnasium and NumPy."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
