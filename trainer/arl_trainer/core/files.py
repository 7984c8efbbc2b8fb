"""Writes files and folders so that a crash leaves either the old one or the new one."""

import os
import shutil
from pathlib import Path


def staging(path: Path) -> Path:
    """Where a file or folder is written before it takes its name."""
    return path.with_name(f".{path.name}.partial")


def write(path: Path, text: str, *, private: bool = False) -> None:
    staging(path).unlink(missing_ok=True)
    staging(path).touch(0o600 if private else 0o666)
    staging(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    _sync(staging(path))
    staging(path).replace(path)


def stage(folder: Path) -> None:
    shutil.rmtree(staging(folder), ignore_errors=True)
    staging(folder).mkdir()


def commit(folder: Path) -> None:
    for path in (*staging(folder).rglob("*"), staging(folder)):
        _sync(path)  # or after a power cut the name could stand over empty files
    old = folder.with_name(f".{folder.name}.old")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    staging(folder).rename(folder)
    _sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder is never taken for a whole one."""
    shutil.rmtree(staging(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(staging(folder)))


def tidy(parent: Path) -> None:
    """Undo the writes and commits that a crash cut short in this folder."""
    for old in parent.glob(".*.old"):
        folder = old.with_name(old.name[1:].removesuffix(".old"))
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
