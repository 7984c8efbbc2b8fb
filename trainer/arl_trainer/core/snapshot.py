"""One rank's share of a folder's files, held in host memory until it is written."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from arl_trainer.core.errors import UsageError
from arl_trainer.core.ranks import Ranks


class Snapshot:
    """Training's thread fills it, without waiting for another rank. Any thread may then write it."""

    def __init__(self, ranks: Ranks, room: int = 0) -> None:
        """It holds up to `room` bytes. A file that does not fit is written as soon as it is added."""
        self.rank = ranks.rank
        self.size = ranks.size
        self.needs_reference = True  # false where the folder already has the frozen reference
        self.overflowed = False
        self._room = room
        self._files: deque[Callable[[], None]] = deque()
        self._indexes: list[Callable[[Ranks], None]] = []
        self._failure: UsageError | None = None

    def add_file(self, write: Callable[[], None], nbytes: int) -> None:
        """`write` must own a copy of its data, of this size."""
        if nbytes <= self._room:
            self._room -= nbytes
            self._files.append(write)
            return
        self.overflowed = True
        self.write_now(write)

    def add_index(self, write: Callable[[Ranks], None]) -> None:
        """Every rank calls `write` together, once all have written their files. It may talk over the given ranks."""
        self._indexes.append(write)

    def write_now(self, write: Callable[[], None]) -> None:
        """A failure is kept for `write`, since the other ranks may be waiting for this one in a collective."""
        if self._failure is not None:
            return
        try:
            with naming_the_cause():
                write()
        except UsageError as error:
            self._failure = error

    def abandon(self) -> None:
        """Have a `write` that is under way fail after its present file."""
        self._failure = UsageError("the run was interrupted")

    def write(self, ranks: Ranks) -> None:
        """Every rank calls this. If one of them fails, all raise a `Halt` with the cause."""
        ranks.together(self._write_files)
        for write in self._indexes:
            write(ranks)

    def _write_files(self) -> None:
        while self._files:
            self.write_now(self._files.popleft())  # which frees its memory
        if self._failure is not None:
            raise self._failure


@contextmanager
def or_at_once(snapshot: Snapshot | None, ranks: Ranks) -> Iterator[Snapshot]:
    """The given snapshot, or else one that is written by the end of the block."""
    if snapshot is not None:
        yield snapshot
        return
    snapshot = Snapshot(ranks)
    yield snapshot
    snapshot.write(ranks)


@contextmanager
def naming_the_cause() -> Iterator[None]:
    """Turn a failed write into an error that `Ranks` passes to every rank. Libraries hide the system's in their own."""
    earlier = sys.exception()  # such as the halt that led to this save
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__ is not None and cause.__context__ is not earlier:
            cause = cause.__context__
        raise UsageError(str(cause) or type(cause).__name__) from error
