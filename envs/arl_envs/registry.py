"""`make`: finds an environment by name, checks its options, and builds it."""

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from arl_envs.errors import SetupError
from arl_envs.splits import SPLITS, WHOLE, ReservedSeeds

BUILTIN = {
    "frozenlake": "arl_envs.frozenlake:FrozenLake",
    "sokoban": "arl_envs.sokoban:Sokoban",
    "bandit": "arl_envs.bandit:Bandit",
    "alfworld": "arl_envs.alfworld:AlfWorld",
    "textworld": "arl_envs.textworld:TextWorld",
    "scienceworld": "arl_envs.scienceworld:ScienceWorld",
    "webshop": "arl_envs.webshop:WebShop",
    "math": "arl_envs.math:ToolMath",
    "swegym": "arl_envs.swegym:SweGym",
}
_FILE_PREFIX = "_arl_env_"


def make(
    name: str, data: str | os.PathLike[str] | None = None, split: str = "train", **options: Any
) -> gymnasium.Env[str, str]:
    """Build a built-in environment, or one named `path/to/file.py:Class` or `module:Class`.

    `data` and `split` reach a constructor that names them. For any other, the splits get different seeds.
    """
    factory = find(name)
    signature = inspect.signature(factory)
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        known = [option for option in parameters if option not in ("data", "split")]
        for option in options:
            if option not in known:
                raise SetupError(f"Environment {name!r} has no option {option!r}. {_hint(option, known)}")
    if data is not None:
        if "data" not in parameters:
            raise SetupError(f"Environment {name!r} takes no data, but was given {os.fspath(data)!r}. Leave data out.")
        options["data"] = data
    if "split" in parameters:
        divides_it_itself = split == WHOLE and not getattr(factory, "takes_whole_data", False)
        options["split"] = "test" if divides_it_itself else split
    elif split not in (*SPLITS, WHOLE):
        raise SetupError(f"Environment {name!r} has no split {split!r}. {_hint(split, SPLITS)}")
    try:
        signature.bind(**options)
    except TypeError as error:
        raise SetupError(f"Environment {name!r} is {error}. Give it as an option.") from None
    env = factory(**options)
    return env if "split" in parameters else ReservedSeeds(env, split)


def _hint(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    if close:
        return f"Did you mean {spellings[close[0]]!r}?"
    return f"Choose from: {', '.join(spellings.values())}." if spellings else "There are none."


def find(name: str) -> Any:
    """The environment's class."""
    place, _, attribute = BUILTIN.get(name, name).rpartition(":")
    if not place:
        raise SetupError(f"There is no environment {name!r}. {_hint(name, BUILTIN)} Name your own as file.py:Class.")
    module = _load_file(Path(place)) if place.endswith(".py") else _load_module(place)
    if not callable(getattr(module, attribute, None)):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise SetupError(f"{place} has no class {attribute!r}. {_hint(attribute, classes)}")
    return getattr(module, attribute)


def forget_files() -> None:
    """Have each environment's file read again at its next use, since it may have been edited."""
    for name in [name for name in sys.modules if name.startswith(_FILE_PREFIX)]:
        del sys.modules[name]


def _load_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SetupError(f"There is no module {name!r}. For a file, write path/to/file.py:Class.") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SetupError(f"The environment's file {path} does not exist. Paths start from {Path.cwd()}.")
    name = f"{_FILE_PREFIX}{path.stem}_{zlib.crc32(bytes(path.resolve())):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
