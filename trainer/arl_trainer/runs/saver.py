"""Writes a run's checkpoints and models in the background, while training goes on."""

import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from weakref import WeakSet

from arl_trainer.config.schema import Config
from arl_trainer.core import files, host_memory
from arl_trainer.core.errors import UsageError
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.snapshot import Snapshot, naming_the_cause
from arl_trainer.runs.checkpoints import Checkpoints
from arl_trainer.runs.progress import Log

MEMORY_SHARE = 0.5  # of a node's available memory, which its ranks' snapshots may take
ABANDON_SECONDS = 15

Fill = Callable[[Path, Snapshot], None]  # adds a folder's content to a snapshot


class Saver:
    """Every rank calls each method together.

    Jobs run one after another, so nothing is deleted before what replaces it has its name. After a job fails, the later
    ones are dropped, which leaves the folder as a crash at that point would. Their threads have a process group of
    their own, so a folder gets its name as soon as the last rank has written.
    """

    def __init__(self, config: Config, ranks: Ranks, log: Log) -> None:
        self._config = config
        self._ranks = ranks
        self._writers = ranks.on_host()
        self._log = log
        self._last_job = _finished()
        self._last_checkpoint = _finished()
        self._last_export = _finished()
        self._snapshots: WeakSet[Snapshot] = WeakSet()
        self._coming: dict[Checkpoints, int] = {}  # the step that is being written
        self._going: set[Path] = set()  # the folders that wait to be deleted
        self._reference_is_sound = True
        self._has_overflowed = False

    def steps(self, checkpoints: Checkpoints) -> list[int]:
        """The steps that there will be once the jobs are done, so that no decision depends on the disk's speed.

        Only the first rank calls this.
        """
        steps = set(checkpoints.steps())
        if checkpoints in self._coming:
            steps.add(self._coming[checkpoints])
        return sorted(step for step in steps if checkpoints.path(step) not in self._going)

    def save(self, checkpoints: Checkpoints, step: int, fill: Fill, inputs: dict[str, str], *, hold: bool) -> None:
        """Start a checkpoint, once the one before is done. With `hold`, its data waits in host memory."""
        self._last_checkpoint.result()
        folder = checkpoints.path(step)
        snapshot = self._stage(folder, hold=hold)
        linked = self._ranks.agreed(lambda: checkpoints.link_reference(step) if self._reference_is_sound else {})
        snapshot.needs_reference = not linked
        fill(files.staging(folder), snapshot)

        def commit() -> None:
            self._reference_is_sound = checkpoints.commit(step, self._config, inputs, linked, self._writers)
            if not self._reference_is_sound:
                remedy = "The next checkpoint gets a new copy." if hold else "It is written again, with a new copy."
                self._log.say(
                    f"warning: The reference that {folder} shares with earlier checkpoints is damaged on disk, so "
                    f"none of them can resume. {remedy}"
                )

        self._coming[checkpoints] = step
        self._last_checkpoint = self._write(folder, snapshot, commit, hold=hold)
        if linked and not hold:  # the run is ending, so no later checkpoint would make up for a damaged reference
            self._last_checkpoint.result()
            if not self._reference_is_sound:
                self.save(checkpoints, step, fill, inputs, hold=False)

    def export(self, folder: Path, fill: Fill, notes: Mapping[str, str], *, hold: bool) -> None:
        """The same for a model folder, which replaces any of that name. `notes` are text files to add."""
        self._last_export.result()
        snapshot = self._stage(folder, hold=hold)
        fill(files.staging(folder), snapshot)

        @naming_the_cause()
        def add_notes_and_commit() -> None:
            for name, text in notes.items():
                (files.staging(folder) / name).write_text(text)
            files.commit(folder)

        self._last_export = self._write(folder, snapshot, lambda: self._writers.agreed(add_notes_and_commit), hold=hold)

    def remove(self, choose: Callable[[], Iterable[Path]]) -> None:
        """Delete the folders that the first rank chooses, once all that was saved before has its name."""
        folders = self._ranks.agreed(lambda: sorted(set(choose()) - self._going))
        if not folders:
            return

        def remove_all() -> None:
            for folder in folders:
                try:
                    files.remove(folder)
                except FileNotFoundError:  # someone was quicker
                    continue
                except OSError as error:
                    raise UsageError(f"{folder} cannot be deleted ({error}). Delete it, and resume.") from None

        self._going.update(folders)
        self._start(lambda: self._writers.agreed(remove_all))

    def check(self) -> None:
        """Raise if a job has failed, without waiting for one that has not."""
        has_failed = self._last_job.done() and self._last_job.exception() is not None
        if any(self._ranks.gather(has_failed)):
            self.wait()

    def wait(self) -> None:
        """Wait for every job, and raise if one has failed."""
        if not self._last_job.done():
            self._log.phase("save")
        self._last_job.result()
        self._coming.clear()
        self._going.clear()

    def end_after(self, error: BaseException) -> None:
        """This rank alone may call it. What is being written is still finished, unless the user is in a hurry."""
        try:
            if not isinstance(error, KeyboardInterrupt):
                wait([self._last_job])
        finally:
            for snapshot in self._snapshots:
                snapshot.abandon()
        wait([self._last_job], ABANDON_SECONDS)

    def _stage(self, folder: Path, *, hold: bool) -> Snapshot:
        room = int(MEMORY_SHARE * host_memory.available_bytes() / self._ranks.per_node) if hold else 0
        try:
            self._ranks.agreed(naming_the_cause()(lambda: files.stage(folder)))
        except UsageError as error:
            raise _cannot_write(folder, error) from None
        snapshot = Snapshot(self._ranks, room)
        self._snapshots.add(snapshot)
        return snapshot

    def _write(self, folder: Path, snapshot: Snapshot, commit: Callable[[], None], *, hold: bool) -> Future[None]:
        def write() -> None:
            try:
                snapshot.write(self._writers)
                commit()
            except UsageError as error:
                raise _cannot_write(folder, error) from None

        def clean_up() -> None:
            if self._ranks.is_first:
                shutil.rmtree(files.staging(folder), ignore_errors=True)

        job = self._start(write, clean_up)
        if hold and not self._has_overflowed and any(self._ranks.gather(snapshot.overflowed)):
            self._has_overflowed = True
            self._log.say(f"warning: Host memory is too short to hold all of {folder}, so training waits for the disk.")
        return job

    def _start(self, work: Callable[[], None], clean_up: Callable[[], None] = lambda: None) -> Future[None]:
        earlier = self._last_job
        job: Future[None] = Future()

        def run() -> None:
            try:
                earlier.result()
                work()
            except BaseException as error:
                clean_up()
                job.set_exception(error)
            else:
                job.set_result(None)

        # A pool's threads would keep the process from ending while they wait for a rank that hangs.
        threading.Thread(target=run, name="saver", daemon=True).start()
        self._last_job = job
        return job


def _finished() -> Future[None]:
    job: Future[None] = Future()
    job.set_result(None)
    return job


def _cannot_write(folder: Path, cause: UsageError) -> UsageError:
    return UsageError(
        f"{folder} cannot be written ({cause}). If the disk is full, free some space. "
        "The same command then resumes from the last whole checkpoint."
    )
