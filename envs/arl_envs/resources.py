"""Where an environment finds its data, its cache and its optional packages."""

import importlib.util
import os
from pathlib import Path

from arl_envs.errors import SetupError


def home() -> Path:
    """The folder that holds each environment's fetched data and, under `cache`, what is built from it."""
    return Path(os.environ.get("ARL_HOME") or "~/.cache/arl").expanduser()


def data_path(name: str, data: str | os.PathLike[str] | None) -> Path:
    """The path that the user gave, or else where `arl data NAME` puts the full set."""
    path = home() / name if data is None else Path(data).expanduser()
    if not path.exists():
        raise SetupError(f"The data of {name} is not at {path}. Run `arl data {name}`, or set env.data to its path.")
    return path


def read_text(path: Path) -> str:
    """A user's data file, which must be UTF-8. A byte-order mark is dropped, and every line ends in a line feed."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: the text is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise SetupError(f"{path} holds NUL bytes, as a UTF-16 file does. Save it as UTF-8.")
    return text


def cache_folder(name: str) -> Path:
    folder = home() / "cache" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on unless the modules are installed, and name the pip extra that brings them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SetupError(f"{module} is not installed. In arl-trainer's folder, run: pip install '.[{extra}]'")
