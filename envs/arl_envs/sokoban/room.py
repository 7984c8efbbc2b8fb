"""Sokoban's rules, as in gym-sokoban."""

from dataclasses import dataclass
from typing import NamedTuple

from arl_envs.grid import Cell, shifted


class Position(NamedTuple):
    """The parts of a board that move."""

    player: Cell
    boxes: frozenset[Cell]


@dataclass(frozen=True, slots=True)
class Room:
    """The parts of a board that stay. Every cell that is not floor is wall."""

    floor: frozenset[Cell]
    targets: frozenset[Cell]

    def push(self, position: Position, move: str) -> Position:
        """The position after a move. A move that is blocked changes nothing."""
        ahead = shifted(position.player, move)
        if ahead not in self.floor:
            return position
        if ahead not in position.boxes:
            return Position(ahead, position.boxes)
        beyond = shifted(ahead, move)
        if beyond not in self.floor or beyond in position.boxes:
            return position
        return Position(ahead, (position.boxes - {ahead}) | {beyond})
