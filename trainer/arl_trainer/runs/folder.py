"""The files of a run folder. docs/runs.md describes their formats."""

import fcntl
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from arl_trainer.config.files import load_config, to_toml
from arl_trainer.config.schema import KEYS, Config
from arl_trainer.errors import UsageError
from arl_trainer.formats import FORMAT_VERSION, FREE_KEYS


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self._config, self._metrics = path / "config.toml", path / "metrics.jsonl"
        self._findings, self.best = path / "guard.jsonl", path / "best"
        self._episodes, self._checkpoints = path / "episodes", path / "checkpoints"

    def check(self, config: Config) -> None:
        """Refuse a folder that holds something else than this run. Writes nothing."""
        if not self._config.exists():
            nearest = next(place for place in (self.path, *self.path.parents) if place.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise UsageError(f"run.dir is {self.path}, but {nearest} is not a folder that can be written to.")
            if any(entry.name in _OWN_NAMES for entry in self.path.glob("*")):
                raise UsageError(f"{self.path} holds a run's files but no config.toml. Pass another --run.dir.")
            return
        if (self.path / ".lock").exists():
            with self._locked(fcntl.LOCK_SH):  # so that a second job is refused before it loads a model
                pass
        done = self.last_checkpoint()
        if done is None and self.model.exists():
            raise UsageError(
                f"{self.path} holds a trained model but no checkpoint to resume from. Pass another --run.dir, "
                f"with --model.name {self.model} to go on from that model."
            )
        stored = self.stored_config()
        if stored is None:
            return
        values = {key: (_value(stored, key), _value(config, key)) for key in KEYS if not key.startswith(FREE_KEYS)}
        if changes := [f"  {key}: {old!r} -> {new!r}" for key, (old, new) in values.items() if old != new]:
            opening = f"{self.path} holds a run with other settings:"
            raise UsageError("\n".join([opening, *changes, "Restore them to resume it, or pass another --run.dir."]))
        if (done or 0) > config.run.steps:
            raise UsageError(f"{self.path} is already at step {done}. Pass --run.steps {done} or more.")

    def stored_config(self) -> Config | None:
        """The settings that a resume must keep. Before the first RL step there are none, so they may be corrected."""
        if not self._config.exists():
            return None
        done = self.last_checkpoint()
        if done is not None:  # the checkpoint's own copy, since config.toml may be the very file that was edited
            return load_config(str(self.checkpoint(done) / self._config.name))
        return load_config(str(self._config)) if len(self._metric_lines()) > 1 else None

    @contextmanager
    def claimed(self, config: Config) -> Iterator[None]:
        """Make the folder and hold it against a second job. The system releases the lock if this process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked(fcntl.LOCK_EX):
            _write(self._config, to_toml(config))
            self._episodes.mkdir(exist_ok=True)
            self._checkpoints.mkdir(exist_ok=True)
            yield

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step_{step:06}"

    def last_checkpoint(self) -> int | None:
        steps = self.checkpoint_steps()
        if not steps:
            return None
        stamp = self.checkpoint(steps[-1]) / "checkpoint.json"
        try:
            version = json.loads(stamp.read_bytes())["format_version"]
        except (OSError, ValueError, KeyError):
            raise UsageError(f"{stamp} is missing or damaged. Move its folder away to resume from before it.") from None
        if version != FORMAT_VERSION:
            raise UsageError(f"{stamp} has format version {version}, and this release reads {FORMAT_VERSION}.")
        return steps[-1]

    def commit_checkpoint(self, step: int, config: Config, spared: int | None = None) -> None:
        """Give a staged checkpoint its name, and only then delete the oldest, other than `spared`."""
        stamp = {"format_version": FORMAT_VERSION, "step": step}
        _write(staging(self.checkpoint(step)) / "checkpoint.json", json.dumps(stamp))
        _write(staging(self.checkpoint(step)) / self._config.name, to_toml(config))
        commit(self.checkpoint(step))
        for old in set(self.checkpoint_steps()[: -config.checkpoint.keep]) - {spared}:
            _remove(self.checkpoint(old))

    def drop_checkpoints(self, *, after: int) -> None:
        for step in reversed(self.checkpoint_steps()):
            if step > after:
                _remove(self.checkpoint(step))

    def best_result(self) -> dict[str, Any] | None:
        stamp = self.best / "best.json"
        return json.loads(stamp.read_text(encoding="utf-8-sig")) if stamp.exists() else None

    def findings(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in _lines(self._findings)]

    def write_findings(self, findings: Iterable[dict[str, Any]]) -> None:
        _write(self._findings, "".join(json.dumps(finding) + "\n" for finding in findings))

    def append_metrics(self, metrics: dict[str, float]) -> None:
        with self._metrics.open("a") as file:
            print(
                json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()}), file=file
            )
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of its metrics

    def write_episodes(self, kind: str, step: int, episodes: Iterable[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(episode, ensure_ascii=False) + "\n" for episode in episodes)
        _write(self._episodes / f"{kind}_{step:06}.jsonl", lines)

    def rewind(self, step: int | None) -> Path | None:
        """Move aside what was logged after a checkpoint, or everything if there is none. Return where it went."""
        for unfinished in self._checkpoints.glob(".*.partial"):
            shutil.rmtree(unfinished)
        last = -1 if step is None else step
        lines = self._metric_lines()
        names = (re.fullmatch(r"(?:train|eval)_(\d+)\.jsonl", file.name) for file in self._episodes.iterdir())
        later = [self._episodes / name[0] for name in names if name and int(name[1]) > last]
        if len(lines) <= last + 1 and not later:
            return None
        aside = self.path / "superseded" / f"{time.time_ns()}"
        aside.mkdir(parents=True)
        _write(aside / self._metrics.name, "".join(lines[last + 1 :]))  # line N is step N
        _write(self._metrics, "".join(lines[: last + 1]))
        for file in later:
            file.rename(aside / file.name)
        return aside

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        with (self.path / ".lock").open("a+") as lock:
            try:
                fcntl.flock(lock, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"Another job is training in {self.path}. Stop it, or pass another --run.dir."
                ) from None
            except OSError as error:
                raise UsageError(f"{self.path} cannot be locked ({error}). Mount its file system with flock.") from None
            yield

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metric_lines()]

    def _metric_lines(self) -> list[str]:
        return _lines(self._metrics)

    def checkpoint_steps(self) -> list[int]:
        numbers = (folder.name.removeprefix("step_") for folder in self._checkpoints.glob("step_*"))
        return sorted(int(number) for number in numbers if number.isdecimal())


_OWN_NAMES = ("metrics.jsonl", "episodes", "checkpoints", "model", "best", "cloned", "guard.jsonl")


def staging(path: Path) -> Path:
    """Where a file or folder is written before it takes its name."""
    return path.with_name(f".{path.name}.partial")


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


def _lines(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    return [line + "\n" for line in lines if line.strip()]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    shutil.rmtree(folder.rename(staging(folder)))


def _write(path: Path, text: str) -> None:
    staging(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    staging(path).replace(path)


def _value(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)
