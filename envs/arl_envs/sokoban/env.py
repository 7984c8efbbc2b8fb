"""Sokoban, in generated rooms or in levels read from Boxoban files."""

import os
import random

from arl_envs.errors import require, require_choice, require_integer
from arl_envs.grid import Cell, GridWorld, MoveResult, render
from arl_envs.resources import data_path
from arl_envs.sokoban import solvers
from arl_envs.sokoban.files import FILE_SPLITS, parse_level, read_levels
from arl_envs.sokoban.layouts import LAYOUTS
from arl_envs.sokoban.room import Position, Room
from arl_envs.splits import SPLITS, WHOLE

_RULES = (
    "Push every box onto a target. You can move up, down, left or right, and you cannot pull. On the map, "
    "P is you, X is a box, O is a target, # is a wall, _ is floor, √ is a box on a target and S is you on a target."
)


_DEFAULT_SIZE = 6
_DEFAULT_BOXES = 1
# gym-sokoban's shaped reward, which also pays 1 for a box pushed onto a target, and -1 for one pushed off.
_WIN_BONUS = 10
_MOVE_COST = 0.1


class Sokoban(GridWorld):
    takes_whole_data = True

    def __init__(
        self,
        split: str = "train",
        size: int | None = None,
        boxes: int | None = None,
        reward: str = "sparse",
        layout: str | None = None,
        moves_per_turn: int = 1,
        max_moves: int | None = None,
        data: str | os.PathLike[str] | None = None,
    ) -> None:
        splits = SPLITS if data is None else (*FILE_SPLITS, WHOLE)
        super().__init__(split, _RULES, moves_per_turn, max_moves, splits)
        require_choice("reward", reward, ("sparse", "shaped"))
        self._shaped = reward == "shaped"
        self._levels: tuple[str, ...] = ()
        if data is not None:
            for option, value in {"size": size, "boxes": boxes, "layout": layout}.items():
                require(value is None, option, value, "left out, since the levels come from data")
            self._levels = read_levels(data_path("sokoban", data).resolve(), split)
            self.num_tasks = len(self._levels)
        self._size = _DEFAULT_SIZE if size is None else size
        self._num_boxes = _DEFAULT_BOXES if boxes is None else boxes
        require_integer("size", self._size, 5, 10)
        require_integer("boxes", self._num_boxes, 1, 3)  # with more, the expert's search takes minutes
        if layout is not None:
            require_choice("layout", layout, LAYOUTS)
        self._generate = LAYOUTS[layout or "scattered"]
        self._height = self._width = self._size

    def _set_up(self, seed: int | None, rng: random.Random) -> None:
        if not self._levels:
            super()._set_up(seed, rng)
            return
        level = rng.choice(self._levels) if seed is None else self._levels[seed % len(self._levels)]
        rows = level.split("\n")
        self._height = len(rows)
        self._width = max(len(row) for row in rows)
        self._start(*parse_level(level))

    def _try_board(self, rng: random.Random) -> bool:
        board = self._generate(rng, self._size, self._num_boxes, self.split)
        if board is None:
            return False
        self._start(*board)
        return True

    def _start(self, room: Room, position: Position) -> None:
        self._room = room
        self._position = position
        self._solutions: dict[Position, list[str]] = {}  # from each position that the expert has planned through

    def _apply(self, move: str | None) -> MoveResult:
        targets = self._room.targets
        placed_before = len(self._position.boxes & targets)
        if move is not None:
            self._position = self._room.push(self._position, move)
        won = self._position.boxes == targets
        if self._shaped:
            newly_placed = len(self._position.boxes & targets) - placed_before
            bonus = _WIN_BONUS if won else 0
            reward = newly_placed + bonus - _MOVE_COST
        else:
            reward = float(won)
        return MoveResult(reward=reward, terminated=won, won=won)

    def _best_moves(self) -> list[str]:
        """The rest of a solution. In a lost position any move is as good as another."""
        if self._position not in self._solutions:
            solve = solvers.fewest_pushes if self._levels else solvers.fewest_moves
            moves = solve(self._room, self._position) or ["up"]
            position = self._position
            for index, move in enumerate(moves):
                self._solutions[position] = moves[index:]
                position = self._room.push(position, move)
        return self._solutions[self._position]

    def _board(self) -> str:
        return render(self._height, self._width, self._symbol)

    def _symbol(self, cell: Cell) -> str:
        if cell not in self._room.floor:
            return "#"
        is_target = cell in self._room.targets
        if cell == self._position.player:
            return "S" if is_target else "P"
        if cell in self._position.boxes:
            return "√" if is_target else "X"
        return "O" if is_target else "_"
