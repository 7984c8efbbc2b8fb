"""Writes files and folders so that a crash leaves either the old one or the new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def write(path: Path, content: str | bytes | Iterator[bytes], *, private: bool = False) -> None:
    """Replace a file atomically. Text is written as UTF-8, and only its owner can read a private file."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # two commands may write one report at once
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if private else 0o666)
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        _sync(partial)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def staging(folder: Path) -> Path:
    """Where a folder is written before it takes its name."""
    return folder.with_name(f".{folder.name}.partial")


def stage(folder: Path) -> None:
    """Make an empty staging folder, for `commit` to finish."""
    shutil.rmtree(staging(folder), ignore_errors=True)
    staging(folder).mkdir()


def commit(folder: Path) -> None:
    """Give the staged folder its name, in place of any folder that has it now."""
    staged = staging(folder)
    for path in (*staged.rglob("*"), staged):
        _sync(path)  # or after a power cut the name could stand over empty files
    old = folder.with_name(f".{folder.name}.old")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    staged.rename(folder)
    _sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted one is never taken for a whole one."""
    doomed = staging(folder)
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def tidy(parent: Path) -> None:
    """Undo the writes and commits that a crash cut short in this folder."""
    for old in parent.glob(".*.old"):
        folder = old.with_name(old.name.removeprefix(".").removesuffix(".old"))
        if folder.exists():
            shutil.rmtree(old)
        else:
            old.rename(folder)
    for unfinished in parent.glob(".*.partial"):
        if unfinished.is_dir():
            shutil.rmtree(unfinished)
        else:
            unfinished.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
