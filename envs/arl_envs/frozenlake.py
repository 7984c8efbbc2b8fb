"""FrozenLake with Gymnasium's rules, on random boards."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import product

from arl_envs.errors import require, require_boolean, require_choice, require_integer
from arl_envs.grid import MOVES, Cell, GridWorld, MoveResult, manhattan, render, shifted, shortest_path
from arl_envs.splits import split_of

_SIDEWAYS = {"up": ("left", "right"), "down": ("left", "right"), "left": ("up", "down"), "right": ("up", "down")}
# For the expert's value iteration.
_DISCOUNT = 0.99
_TOLERANCE = 1e-6


class FrozenLake(GridWorld):
    def __init__(
        self,
        split: str = "train",
        size: int = 4,
        holes: float = 0.2,
        slippery: bool = False,
        max_distance: int | None = None,
        observation: str = "grid",
        moves_per_turn: int = 1,
        max_moves: int | None = None,
    ) -> None:
        require_integer("size", size, 3, 16)
        require(type(holes) in (int, float) and 0 <= holes <= 0.9, "holes", holes, "a share from 0 to 0.9")
        require_boolean("slippery", slippery)
        require_choice("observation", observation, ("grid", "words"))
        if max_distance is not None:
            require_integer("max_distance", max_distance, 1, 256)
        self._size = size
        self._hole_share = holes
        self._slippery = slippery
        self._max_distance = max_distance or size * size
        self._in_words = observation == "words"
        self._cells: list[Cell] = list(product(range(size), range(size)))
        rules = "Walk to the goal and avoid the holes. You can move up, down, left or right."
        if not self._in_words:
            rules += " On the map, P is you, G is the goal, O is a hole and _ is ice."
        if slippery:
            rules += " The ice is slippery, so a move may go sideways."
        super().__init__(split, rules, moves_per_turn, max_moves)

    def _try_board(self, rng: random.Random) -> bool:
        self._player, self._goal = rng.sample(self._cells, 2)
        other_cells = [cell for cell in self._cells if cell not in (self._player, self._goal)]
        self._holes = {cell for cell in other_cells if rng.random() < self._hole_share}
        # The start is left out, so that no training episode walks through a test board.
        if split_of((self._goal, sorted(self._holes))) != self.split:
            return False
        path = shortest_path(self._player, self._safe_steps, lambda cell: cell == self._goal)
        return path is not None and len(path) <= self._max_distance

    def _apply(self, move: str | None) -> MoveResult:
        if move is not None:
            direction = self._rollout_rng.choice(self._directions(move))
            self._player = self._after(self._player, direction)
        won = self._player == self._goal
        fell = self._player in self._holes
        return MoveResult(reward=float(won), terminated=won or fell, won=won)

    def _directions(self, move: str) -> tuple[str, ...]:
        """Where a move may take the player. Each is equally likely."""
        return (move, *_SIDEWAYS[move]) if self._slippery else (move,)

    def _after(self, cell: Cell, move: str) -> Cell:
        row, column = shifted(cell, move)
        is_on_board = 0 <= row < self._size and 0 <= column < self._size
        return (row, column) if is_on_board else cell

    def _safe_steps(self, cell: Cell) -> Iterator[tuple[str, Cell]]:
        for move in MOVES:
            neighbour = self._after(cell, move)
            if neighbour not in self._holes:
                yield move, neighbour

    def _best_moves(self) -> list[str]:
        """The moves that reach the goal soonest. On slippery ice, only the first is known."""
        values = self._value_iteration()
        horizon = 1 if self._slippery else self._moves_per_turn
        moves = []
        cell = self._player
        for _ in range(horizon):
            move = max(MOVES, key=partial(self._action_value, values, cell))
            moves.append(move)
            cell = self._after(cell, move)
            if cell == self._goal:
                break
        return moves

    def _value_iteration(self) -> dict[Cell, float]:
        values = dict.fromkeys(self._cells, 0.0)
        values[self._goal] = 1.0
        ice = [cell for cell in self._cells if cell != self._goal and cell not in self._holes]
        while True:
            updated = {}
            for cell in ice:
                updated[cell] = max(self._action_value(values, cell, move) for move in MOVES)
            change = max((updated[cell] - values[cell] for cell in ice), default=0)
            values.update(updated)
            if change <= _TOLERANCE:
                return values

    def _action_value(self, values: dict[Cell, float], cell: Cell, move: str) -> float:
        next_values = [values[self._after(cell, direction)] for direction in self._directions(move)]
        return _DISCOUNT * sum(next_values) / len(next_values)

    def _board(self) -> str:
        return render(self._size, self._size, self._symbol)

    def _symbol(self, cell: Cell) -> str:
        has_player = cell == self._player
        if cell == self._goal:
            return "√" if has_player else "G"
        if cell in self._holes:
            return "X" if has_player else "O"
        return "P" if has_player else "_"

    def _observe(self) -> str:
        if not self._in_words:
            return self._board()
        if self._player == self._goal:
            return "You reached the goal."
        if self._player in self._holes:
            return "You fell into a hole."
        distance = manhattan(self._player, self._goal)
        to_goal = [move for move in MOVES if manhattan(shifted(self._player, move), self._goal) < distance]
        to_holes = [move for move in MOVES if shifted(self._player, move) in self._holes]
        return f"The goal is {' and '.join(to_goal)}. Holes: {' and '.join(to_holes) or 'none'}."
