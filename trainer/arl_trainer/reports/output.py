"""Writes a report or a plot to the file that --out names."""

from pathlib import Path

from arl_trainer.core import files
from arl_trainer.core.errors import UsageError


def write_output(path: Path, content: str | bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, content)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}. Pass another --out.") from None
