"""Chooses the episodes that a page has room for, and reads only their files."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from arl_trainer.core.terminal import printable
from arl_trainer.reports.logs import EpisodeFile, RunLog, number, records

BUDGET = 5_000_000  # bytes of the page
FILES = {"train": 60, "eval": 20}  # how many are read, when not all fit
LONGEST_TEXT = 8_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    episodes: list[dict[str, Any]]  # newest first
    is_whole: bool


def embedded(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def sample_episodes(run: RunLog, files: Sequence[EpisodeFile]) -> Sample:
    if sum(file.size for file in files) <= BUDGET:
        episodes = [episode for file in reversed(files) for episode in _read(run, file)]
        if _size(episodes) <= BUDGET:  # escapes can make them larger than their files
            return Sample(episodes=episodes, is_whole=True)
    marks = [finding.step for finding in run.findings]
    ranked = [_ranked([file for file in files if file.kind == kind], marks)[:count] for kind, count in FILES.items()]
    chosen = _interleaved(ranked)
    episodes, left, is_whole = [], BUDGET, len(chosen) == len(files)
    for done, file in enumerate(chosen):
        share, used = left / (len(chosen) - done), 0
        for episode in _varied(_read(run, file)):
            size = _size(episode)
            if used + size > (share if used else left):  # the first may exceed the share, or long ones never show
                is_whole = False
                break
            episodes.append(episode)
            used += size
        left -= used
    episodes.sort(key=lambda episode: (-episode["step"], episode["kind"] == "eval", episode["number"]))
    return Sample(episodes=episodes, is_whole=is_whole)


def _size(value: Any) -> int:
    return len(embedded(value).encode(errors="backslashreplace")) + 1


def _interleaved(lists: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for row in zip_longest(*lists) for item in row if item is not None]


def _ranked(files: list[EpisodeFile], marks: list[int]) -> list[EpisodeFile]:
    """The last, the first, those nearest to a finding, and then the rest, so that any prefix is evenly spread."""
    if not files:
        return []
    places = [len(files) - 1, 0]
    places += [min(range(len(files)), key=lambda place: abs(files[place].step - mark)) for mark in marks]
    for depth in range(1, len(files).bit_length() + 1):
        places += [len(files) * part >> depth for part in range(1, 1 << depth, 2)]
    return [files[place] for place in dict.fromkeys(places)]


def _varied(episodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Take each kind of episode in turn, so that a step's one win or one invalid turn is shown."""
    random.Random(0).shuffle(episodes)
    kinds = defaultdict(list)
    for episode in episodes:
        invalid, flagged = (any(turn[key] for turn in episode["turns"]) for key in ("invalid", "flagged"))
        kinds[episode["outcome"], invalid, flagged].append(episode)
    return _interleaved(list(kinds.values()))


def _is_episode(record: dict[str, Any]) -> bool:
    return isinstance(turns := record.get("turns"), list) and all(isinstance(turn, dict) for turn in turns)


def _read(run: RunLog, file: EpisodeFile) -> list[dict[str, Any]]:
    return [
        {"kind": file.kind, "step": file.step, "number": place}
        | {"outcome": _outcome(record)}
        | _fields(record, ("task", "task_type", "env", "strategy", "ending", "last_observation"), ("return", "score"))
        | {"turns": list(_turns(record))}
        for place, record in enumerate(records(file.path, run.notes, _is_episode), 1)
    ]


def _outcome(record: dict[str, Any]) -> str:
    if record.get("ending") == "failed":
        return "failed"
    return "ended" if record.get("success") is None else "won" if record["success"] else "lost"


def _turns(episode: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for turn in episode["turns"]:
        marks = {"invalid": int(turn.get("valid") is False), "flagged": int(bool(turn.get("flagged")))}
        yield marks | _fields(turn, ("observation", "reply", "action"), ("reward", "advantage", "tokens"))


def _fields(record: dict[str, Any], texts: Sequence[str], numbers: Sequence[str]) -> dict[str, Any]:
    shown: dict[str, Any] = {key: _shortened(str(record[key])) for key in texts if record.get(key) is not None}
    return shown | {key: number(record[key]) for key in numbers if key in record}


def _shortened(text: str) -> str:
    if (extra := len(text) - LONGEST_TEXT) > 0:
        text = f"{text[: LONGEST_TEXT // 2]}\n[… {extra:,} characters left out …]\n{text[-LONGEST_TEXT // 2 :]}"
    return printable(text)
