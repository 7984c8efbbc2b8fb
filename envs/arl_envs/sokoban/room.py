"""Sokoban's rules, as in gym-sokoban, and two solvers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from arl_envs.grid import MOVES, Cell, shifted, shortest_path


class Position(NamedTuple):
    player: Cell
    boxes: frozenset[Cell]


@dataclass(frozen=True, slots=True)
class Room:
    floor: frozenset[Cell]
    targets: frozenset[Cell]

    def push(self, position: Position, move: str) -> Position:
        ahead, beyond = shifted(position.player, move), shifted(position.player, move, 2)
        if ahead not in position.boxes:
            return Position(ahead, position.boxes) if ahead in self.floor else position
        if beyond in self.floor and beyond not in position.boxes:
            return Position(ahead, position.boxes - {ahead} | {beyond})
        return position

    def solve(self, position: Position) -> list[str] | None:
        """A solution with the fewest moves."""
        alive = self._cells_that_reach_a_target()

        def successors(current: Position) -> Iterator[tuple[str, Position]]:
            return ((move, after) for move in MOVES if (after := self.push(current, move)).boxes <= alive)

        return shortest_path(position, successors, lambda current: current.boxes == self.targets)

    def solve_by_pushes(self, position: Position) -> list[str] | None:
        """A solution with the fewest pushes. It skips the walks between them, so it copes with Boxoban's rooms."""
        # A set of cells is an integer with a bit for each. A spare column keeps a shift from wrapping around.
        width = 2 + max(column for _, column in self.floor)

        def bits(cells: Iterable[Cell]) -> int:
            return sum(1 << (row * width + column) for row, column in cells)

        def slide(cells: int, offset: int) -> int:
            return cells << offset if offset > 0 else cells >> -offset

        def reach(cells: int, boxes: int) -> int:
            free, before = floor & ~boxes, 0
            while cells != before:
                before, cells = cells, (cells | cells << 1 | cells >> 1 | cells << width | cells >> width) & free
            return cells

        def pushes(state: tuple[int, int]) -> Iterator[tuple[tuple[int, str], tuple[int, int]]]:
            region, boxes = state
            for move, offset in offsets.items():
                movable = slide(region, offset) & boxes & slide(alive & ~boxes, -offset)
                while movable:
                    box = movable & -movable
                    movable ^= box
                    after = boxes ^ box | slide(box, offset)
                    yield (box, move), (reach(box, after), after)

        floor, targets, alive = bits(self.floor), bits(self.targets), bits(self._cells_that_reach_a_target())
        offsets = {move: down * width + right for move, (down, right) in MOVES.items()}
        start = reach(bits([position.player]), bits(position.boxes)), bits(position.boxes)
        found = shortest_path(start, pushes, lambda state: state[1] == targets)
        if found is None:
            return None
        moves = []
        for box, move in found:
            behind = shifted(divmod(box.bit_length() - 1, width), move, -1)
            moves += [*self._walk(position, behind), move]
            position = self.push(Position(behind, position.boxes), move)
        return moves

    def _walk(self, position: Position, goal: Cell) -> list[str]:
        free = self.floor - position.boxes

        def steps(cell: Cell) -> Iterator[tuple[str, Cell]]:
            return ((move, to) for move in MOVES if (to := shifted(cell, move)) in free)

        return shortest_path(position.player, steps, lambda cell: cell == goal) or []

    def _cells_that_reach_a_target(self) -> set[Cell]:
        alive, frontier = set(self.targets), list(self.targets)
        while frontier:
            cell = frontier.pop()
            for move in MOVES:
                source = shifted(cell, move)
                if source not in alive and source in self.floor and shifted(cell, move, 2) in self.floor:
                    alive.add(source)
                    frontier.append(source)
        return alive
