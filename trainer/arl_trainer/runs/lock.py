"""Keeps two jobs from training in one run folder. The system releases the lock if its process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from arl_trainer.core.errors import UsageError

LOCK_FILE = ".lock"
# Every rank of a starting job takes the lock for a moment, to see that it is free. So each waits for the others.
WAIT_SECONDS = 1.0
WAIT_SECONDS_PER_RANK = 0.05


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, or raise a UsageError if another job does."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    # A soft lock would outlive a job that is killed, and then refuse its resume.
    lock = FileLock(folder / LOCK_FILE, fallback_to_soft=False)
    try:
        lock.acquire(timeout=WAIT_SECONDS + WAIT_SECONDS_PER_RANK * ranks)
    except Timeout:
        raise UsageError(f"Another job is training in {folder}. Stop it, or pass another --run.dir.") from None
    except OSError as error:
        if error.filename is not None:  # the file cannot be opened, as on a read-only disk
            raise
        raise UsageError(f"{folder} cannot be locked ({error}). Mount its file system with flock.") from None
    try:
        yield
    finally:
        lock.release()


def check_unlocked(folder: Path) -> None:
    """Raise a UsageError if another job holds the folder. Creates no file."""
    if (folder / LOCK_FILE).exists():
        with locked(folder):
            pass
