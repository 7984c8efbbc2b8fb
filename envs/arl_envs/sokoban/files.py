"""Reads Sokoban levels from files in Boxoban's format."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from arl_envs.errors import SetupError
from arl_envs.grid import Cell
from arl_envs.resources import read_text
from arl_envs.sokoban.room import Position, Room
from arl_envs.splits import WHOLE, split_of

FILE_SPLITS = ("train", "valid", "test")
# The marks of the cells that hold each thing. * is a box on a target, and + is the player on one.
_PLAYER = "@+"
_BOX = "$*"
_TARGET = ".*+"
_FLOOR = " @$.*+"
_UNKNOWN_MARK = re.compile(r"[^# @$.*+]")
_WITHOUT_PLAYER_AND_BOXES = str.maketrans("@$*+", "  ..")


@cache
def read_levels(path: Path, split: str) -> tuple[str, ...]:
    """A split's levels, kept as text since Boxoban has over a million."""
    files = sorted(path.rglob("*.txt")) if path.is_dir() else [path]
    if not files:
        raise SetupError(f"{path} holds no .txt file of Sokoban levels. Set env.data to a Boxoban file or folder.")
    files_by_split = {}
    for name in FILE_SPLITS:
        files_by_split[name] = [file for file in files if name in file.relative_to(path).parent.parts]
    if any(files_by_split.values()):
        return _split_by_folder(path, files_by_split, split)
    return _split_by_checksum(path, files, split)


def parse_level(level: str) -> tuple[Room, Position]:
    (player,) = _cells_with(_PLAYER, level)
    room = Room(floor=_cells_with(_FLOOR, level), targets=_cells_with(_TARGET, level))
    return room, Position(player, boxes=_cells_with(_BOX, level))


def _cells_with(marks: str, level: str) -> frozenset[Cell]:
    cells = []
    for row, line in enumerate(level.split("\n")):
        cells += [(row, column) for column, mark in enumerate(line) if mark in marks]
    return frozenset(cells)


def _split_by_folder(path: Path, files_by_split: dict[str, list[Path]], split: str) -> tuple[str, ...]:
    if split == WHOLE:
        split = "test"
    files = files_by_split[split]
    if split == "test" and not files:  # Boxoban's medium set has no test folder
        files = files_by_split["valid"]
    levels = tuple(level for file in files for level in _read_file(file))
    if not levels:
        raise SetupError(
            f"{path} has no {split} level. Put some in a folder named {split}, or set env.data to one file or folder "
            "to have it divided."
        )
    return levels


def _split_by_checksum(path: Path, files: list[Path], split: str) -> tuple[str, ...]:
    levels = [level for file in files for level in _read_file(file)]
    if split != WHOLE:
        levels = [level for level in levels if split_of(level.translate(_WITHOUT_PLAYER_AND_BOXES)) == split]
    if not levels:
        raise SetupError(
            f"{path} has no {split} level. Without folders named for the splits, a checksum gives about one level in "
            "five to test, the rest to train."
        )
    return tuple(levels)


def _read_file(file: Path) -> Iterator[str]:
    """A title, which starts with `;`, separates two levels. In a file without titles, a blank line does."""
    lines = [line.rstrip() for line in read_text(file).splitlines()]
    has_titles = any(line.startswith(";") for line in lines)
    lines.append(";")  # ends the last level
    rows: list[str] = []
    first_line = 0
    for number, line in enumerate(lines, 1):
        is_separator = line.startswith(";") or (not line and not has_titles)
        if is_separator:
            if rows:
                yield _checked("\n".join(rows), f"{file}, line {first_line}")
            rows = []
        elif line:
            if mark := _UNKNOWN_MARK.search(line):
                raise SetupError(f"{file}, line {number}: {mark[0]!r} is none of the marks # @ $ . * + and space.")
            if not rows:
                first_line = number
            rows.append(line)


def _checked(level: str, place: str) -> str:
    players = _count(_PLAYER, level)
    boxes = _count(_BOX, level)
    targets = _count(_TARGET, level)
    if players != 1:
        raise SetupError(f"{place}: the level has {players} players (@ or +), but needs one.")
    if boxes != targets:
        raise SetupError(f"{place}: the level has {boxes} boxes and {targets} targets, but needs as many of each.")
    if "$" not in level:
        raise SetupError(f"{place}: the level has no box left to push. Remove it.")
    return level


def _count(marks: str, level: str) -> int:
    return sum(level.count(mark) for mark in marks)
