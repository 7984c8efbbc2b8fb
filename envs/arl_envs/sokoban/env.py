"""Sokoban, in generated rooms or in levels read from Boxoban files."""

import os
import random

from arl_envs.errors import require, require_integer
from arl_envs.grid import Cell, GridWorld
from arl_envs.resources import data_path
from arl_envs.sokoban.files import FILE_SPLITS, parse_level, read_levels
from arl_envs.sokoban.layouts import LAYOUTS
from arl_envs.sokoban.room import Position, Room
from arl_envs.splits import SPLITS, WHOLE

_RULES = (
    "Push every box onto a target. You can move up, down, left or right, and you cannot pull. On the map, "
    "P is you, X is a box, O is a target, # is a wall, _ is floor, √ is a box on a target and S is you on a target."
)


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
        super().__init__(split, _RULES, moves_per_turn, max_moves, SPLITS if data is None else (*FILE_SPLITS, WHOLE))
        require(reward in ("sparse", "shaped"), "reward", reward, "sparse or shaped")
        self._shaped = reward == "shaped"
        self._levels: tuple[str, ...] = ()
        if data is not None:
            for option, value in {"size": size, "boxes": boxes, "layout": layout}.items():
                require(value is None, option, value, "left out, since the levels come from data")
            self._levels = read_levels(data_path("sokoban", data).resolve(), split)
            self.num_tasks = len(self._levels)
        self._size, self._num_boxes = 6 if size is None else size, 1 if boxes is None else boxes
        require_integer("size", self._size, 5, 10)
        require_integer("boxes", self._num_boxes, 1, 3)  # with more, the expert's search takes minutes
        require(layout in (None, *LAYOUTS), "layout", layout, " or ".join(LAYOUTS))
        self._generate, self._shape = LAYOUTS[layout or "scattered"], (self._size, self._size)

    def _best_moves(self) -> list[str]:
        """The rest of a solution. In a lost position any move is as good as another."""
        if self._position not in self._plan:
            position, solve = self._position, self._room.solve_by_pushes if self._levels else self._room.solve
            moves = solve(position) or ["up"]
            for done, move in enumerate(moves):
                self._plan[position] = moves[done:]
                position = self._room.push(position, move)
        return self._plan[self._position]

    def _start(self, room: Room, position: Position) -> None:
        self._room, self._position = room, position
        self._plan: dict[Position, list[str]] = {}

    def _set_up(self, seed: int | None, source: random.Random) -> None:
        if not self._levels:
            return super()._set_up(seed, source)
        level = source.choice(self._levels) if seed is None else self._levels[seed % len(self._levels)]
        rows = level.split("\n")
        self._shape = len(rows), max(map(len, rows))
        return self._start(*parse_level(level))

    def _draw(self, source: random.Random) -> bool:
        drawn = self._generate(source, self._size, self._num_boxes, self.split)
        if drawn is not None:
            self._start(*drawn)
        return drawn is not None

    def _apply(self, move: str | None) -> tuple[float, bool, bool]:
        before, targets = self._position, self._room.targets
        if move is not None:
            self._position = self._room.push(before, move)
        won = self._position.boxes == targets
        placed = len(self._position.boxes & targets) - len(before.boxes & targets)
        return placed + 10 * won - 0.1 if self._shaped else float(won), won, won

    def _board(self) -> str:
        def mark(cell: Cell) -> str:
            if cell not in self._room.floor:
                return "#"
            symbols = "PS" if cell == self._position.player else "X√" if cell in self._position.boxes else "_O"
            return symbols[cell in self._room.targets]

        height, width = self._shape
        return "\n".join("".join(mark((row, column)) for column in range(width)) for row in range(height))
