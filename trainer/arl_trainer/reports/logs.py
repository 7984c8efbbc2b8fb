"""What a run has written so far. It may be live or killed, so files may be missing and a last line may be torn."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from arl_trainer.core.errors import UsageError
from arl_trainer.core.formats import Finding, check_version
from arl_trainer.core.redaction import redacted, remember_secrets

Metrics = dict[int, dict[str, float | None]]  # by step, in order. None is a value that was not finite


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeFile:
    kind: str  # train or eval
    step: int
    path: Path
    size: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RunLog:
    path: Path
    settings: dict[str, Any]  # by dotted key
    metrics: Metrics
    findings: list[Finding]
    notes: list[str]  # what could not be read

    @classmethod
    def read(cls, folder: str) -> Self:
        path, notes = Path(folder).expanduser(), list[str]()
        settings = _settings(path)
        findings = [_finding(record) for record in records(path / "guard.jsonl", notes, _has_step)]
        metrics = _metrics(path / "metrics.jsonl", notes)
        return cls(path=path, settings=settings, metrics=metrics, findings=findings, notes=notes)

    def curve(self, metric: str) -> dict[int, float]:
        return {step: value for step, row in self.metrics.items() if (value := row.get(metric)) is not None}

    @property
    def score(self) -> str:
        """What the run is judged by: its success, or where the environment tells none, its return."""
        has_success = any(key.endswith("/success") for row in self.metrics.values() for key in row)
        return "success" if has_success or not self.curve("eval/return") else "return"

    def episodes_played(self) -> dict[int, float]:
        """The training episodes played up to each step, with those that the filter dropped or that failed."""
        played, total = {}, 0.0
        for step, row in self.metrics.items():
            played[step] = total = total + (row.get("train/episodes") or 0) + (row.get("train/failed") or 0)
        return played

    def superseded(self) -> list[Metrics]:
        """The first tries of steps that a rollback or a resume ran again, oldest first."""
        return [_metrics(path, self.notes) for path in sorted(self.path.glob("superseded/*/metrics.jsonl"))]

    def episode_files(self) -> list[EpisodeFile]:
        files = []
        for path in self.path.glob("episodes/*.jsonl"):
            if name := re.fullmatch(r"(train|eval)_([0-9]+)", path.stem):
                try:
                    files.append(EpisodeFile(kind=name[1], step=int(name[2]), path=path, size=path.stat().st_size))
                except FileNotFoundError:
                    continue  # a rollback has just moved it
        return sorted(files, key=lambda file: (file.step, file.kind))


def records(path: Path, notes: list[str], fits: Callable[[dict[str, Any]], bool]) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON Lines file. A damaged line is noted, unless it is the one being written."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")  # splitlines cuts at U+2028 too
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    damaged = []
    for place, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and fits(record):
            yield record
        elif line.strip() and place < len(lines):
            damaged.append(place)
    if damaged:
        notes.append(f"{path} has {len(damaged)} damaged line(s), which are left out. The first is line {damaged[0]}.")


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None  # which NaN is not


def flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def spelled(value: Any) -> str:
    """A setting's value, much as a flag would give it."""
    if value is None:
        return "unset"
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.toml"
    try:
        raw = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        inside = next((config.parent for config in sorted(folder.glob("*/config.toml"))), None)
        problem = "has no config.toml, so it is not a run folder" if folder.exists() else "does not exist"
        fix = f"Did you mean {inside}?" if inside else "Name the folder that `arl train` printed, such as runs/NAME."
        raise UsageError(f"{folder} {problem}. {fix}") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Each checkpoint holds a copy of it.") from None
    if (version := raw.pop("format_version", None)) is None:
        raise UsageError(f"{path} has no format_version, so no run wrote it. Name the folder that `arl train` printed.")
    check_version(path, version)
    remember_secrets(raw)  # format 1 holds them in full
    return flattened(redacted(raw))


def _has_step(record: dict[str, Any]) -> bool:
    return isinstance(record.get("step"), int) and 0 <= record["step"] < 2**31


def _metrics(path: Path, notes: list[str]) -> Metrics:
    rows = {record.pop("step"): record for record in records(path, notes, _has_step)}
    return {
        step: {key: number(value) for key, value in rows[step].items() if not isinstance(value, str | list | dict)}
        for step in sorted(rows)
    }


def _finding(record: dict[str, Any]) -> Finding:
    texts = {key: str(record.get(key) or "") for key in ("kind", "cause", "evidence", "advice", "action")}
    to_step = record.get("to_step")
    return Finding(step=record["step"], to_step=to_step if isinstance(to_step, int) else None, **texts)
