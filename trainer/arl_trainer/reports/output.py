"""Writes a report or a plot whole, so that a reader never sees half of one."""

import os
from contextlib import suppress
from pathlib import Path

from arl_trainer.core.errors import UsageError


def write_output(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UsageError(f"{path} cannot be written: {error.strerror}. Pass another --out.") from None
