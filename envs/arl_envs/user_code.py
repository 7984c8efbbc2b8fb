"""Imports the user's own code: the part before the colon in `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType

_MODULE_PREFIX = "_arl_user_"


def is_missing_file(place: str) -> bool:
    return place.endswith(".py") and not Path(place).is_file()


def load_module(place: str, *, private: bool = False) -> ModuleType:
    """Import a module by name, or a file by path.

    A file runs once and is then reused. With `private` it runs again, and shares no state with any other load.
    """
    if not place.endswith(".py"):
        return importlib.import_module(place)
    path = Path(place)
    name = f"{_MODULE_PREFIX}{path.stem}_{zlib.crc32(bytes(path.resolve())):x}"
    if private:
        return _run_file(path, f"{name}_private")
    if name in sys.modules:
        return sys.modules[name]
    return _run_file(path, name)


def forget_files() -> None:
    """Have each of the user's files read again at its next use, since it may have been edited."""
    for name in list(sys.modules):
        if name.startswith(_MODULE_PREFIX):
            del sys.modules[name]


def _run_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    # Cached bytecode would hide an edit of the same size within the same second.
    code = compile(path.read_bytes(), module.__file__ or path, "exec")
    sys.modules[name] = module  # dataclasses and pickle look a class's module up here
    try:
        exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
