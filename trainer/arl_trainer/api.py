"""`arl_trainer.train`, for notebooks and scripts. Torch is imported at the first call, as workers import this too."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arl_trainer.core.errors import UsageError


def train(config: str | os.PathLike[str] | Mapping[str, Any]) -> Path:
    """Train, or resume the run if its folder exists, and return that folder.

    `config` is a recipe's name, a TOML file, or a dict of its sections, in which env.name may be a class.
    A mistake in it raises `UsageError`.
    """
    from arl_envs.user_code import forget_files
    from arl_trainer.config.files import config_from, load_config, replace

    if isinstance(config, Mapping):
        settings = config_from(_plain(config), resuming=True)
    elif isinstance(config, str | os.PathLike):
        settings = load_config(os.fspath(config), resuming=True)
    else:
        raise UsageError(f"config is a {type(config).__name__}. Give a recipe's name, a TOML file or a dict.")
    has_a_notebook_class = any(env.name.startswith("__main__:") for env in settings.env.members().values())
    if has_a_notebook_class:
        if settings.env.workers or settings.env.timeout:
            raise UsageError(
                "env.workers and env.timeout need worker processes, which cannot import a class from a notebook or "
                "the main script. Move it to a file, and name it as file.py:Class."
            )
        settings = replace(settings, "env", workers=0)

    from arl_trainer.launch import job

    forget_files()  # an environment's file may have been edited since the last call
    return job.train(settings)


def _plain(value: Any) -> Any:
    """A copy that TOML can hold, with paths as text and classes by name."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        module = value.__module__
        name = value.__name__
        if getattr(sys.modules.get(module), name, None) is not value:
            raise UsageError(f"{name} cannot be found by its name. Define it at the top level.")
        return f"{module}:{name}"
    if not isinstance(value, str | int | float):
        raise UsageError(
            f"The config holds a {type(value).__name__}, which config.toml cannot store. "
            'Give text, numbers, lists and dicts, an environment as its class, and "none" to turn a setting off.'
        )
    return value
