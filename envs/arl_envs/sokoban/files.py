"""Reads Sokoban levels from files in Boxoban's format."""

import codecs
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from arl_envs.errors import SetupError
from arl_envs.grid import Cell
from arl_envs.sokoban.room import Position, Room
from arl_envs.splits import WHOLE, split_of

FILE_SPLITS = ("train", "valid", "test")
_UNKNOWN_MARK = re.compile(r"[^# @$.*+]")
_FIXED_PARTS = str.maketrans("@$*+", "  ..")


@cache
def read_levels(path: Path, split: str) -> tuple[str, ...]:
    """A split's levels, kept as text since Boxoban has over a million. Folders named for the splits decide it."""
    files = sorted(path.rglob("*.txt")) if path.is_dir() else [path]
    if not files:
        raise SetupError(f"{path} holds no .txt file of Sokoban levels. Set env.data to a Boxoban file or folder.")
    named = {name: [file for file in files if name in file.relative_to(path).parts[:-1]] for name in FILE_SPLITS}
    if any(named.values()):
        split = "test" if split == WHOLE else split
        files = named[split] or (named["valid"] if split == "test" else [])  # the medium set has no test folder
        levels = [level for file in files for level in _read(file)]
        fix = f"Put some in a folder named {split}, or set env.data to one file or folder to have it divided."
    else:
        levels = [level for file in files for level in _read(file)]
        if split != WHOLE:
            levels = [level for level in levels if split_of(level.translate(_FIXED_PARTS)) == split]
        fix = (
            "Without folders named for the splits, a checksum gives about one level in five to test, the rest to train."
        )
    if not levels:
        raise SetupError(f"{path} has no {split} level. {fix}")
    return tuple(levels)


def parse_level(level: str) -> tuple[Room, Position]:
    def cells(marks: str) -> frozenset[Cell]:
        rows = enumerate(level.split("\n"))
        return frozenset((row, column) for row, line in rows for column, mark in enumerate(line) if mark in marks)

    (player,) = cells("@+")
    return Room(cells(" @$.*+"), cells(".*+")), Position(player, cells("$*"))


def _read(file: Path) -> Iterator[str]:
    """A line that starts with `;` begins a level. In a file without such lines, a blank line does."""
    try:
        raw = file.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{file} cannot be read: {error}. Save it as UTF-8 text.") from None
    lines = [line.rstrip() for line in text.splitlines()]
    titled = any(line.startswith(";") for line in lines)
    rows: list[str] = []
    for number, line in enumerate([*lines, ";"], 1):
        if line and not line.startswith(";"):
            if mark := _UNKNOWN_MARK.search(line):
                raise SetupError(f"{file}, line {number}: {mark[0]!r} is none of the marks # @ $ . * + and space.")
            if not rows:
                first = number
            rows.append(line)
        elif rows and (line or not titled):
            yield _checked("\n".join(rows), f"{file}, line {first}")
            rows = []


def _checked(level: str, place: str) -> str:
    players, boxes, targets = (sum(map(level.count, marks)) for marks in ("@+", "$*", ".*+"))
    if players != 1:
        raise SetupError(f"{place}: the level has {players} players (@ or +), but needs one.")
    if boxes != targets:
        raise SetupError(f"{place}: the level has {boxes} boxes and {targets} targets, but needs as many of each.")
    if "$" not in level:
        raise SetupError(f"{place}: the level has no box left to push. Remove it.")
    return level
