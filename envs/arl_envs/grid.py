"""What the generated grid worlds share: four moves, shortest paths, and boards that belong to one split."""

import random
import string
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import gymnasium

from arl_envs.errors import SetupError, require_choice, require_integer
from arl_envs.game import StepResult
from arl_envs.splits import SPLITS

Cell = tuple[int, int]  # row, column
State = TypeVar("State", bound=Hashable)
Move = TypeVar("Move")

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
ATTEMPTS = 5000  # to generate a board
_SEPARATOR = " || "  # between the moves of one turn


class MoveResult(NamedTuple):
    reward: float
    terminated: bool
    won: bool


def shifted(cell: Cell, move: str, distance: int = 1) -> Cell:
    row, column = cell
    down, right = MOVES[move]
    return row + distance * down, column + distance * right


def manhattan(first: Cell, second: Cell) -> int:
    return abs(first[0] - second[0]) + abs(first[1] - second[1])


def render(height: int, width: int, symbol_of: Callable[[Cell], str]) -> str:
    lines = []
    for row in range(height):
        lines.append("".join(symbol_of((row, column)) for column in range(width)))
    return "\n".join(lines)


def shortest_path(
    start: State, successors: Callable[[State], Iterable[tuple[Move, State]]], is_goal: Callable[[State], bool]
) -> list[Move] | None:
    """Breadth-first search. None means that no goal can be reached."""
    parents: dict[State, tuple[Move, State] | None] = {start: None}
    frontier = deque([start])
    while frontier:
        state = frontier.popleft()
        if is_goal(state):
            return _path_to(state, parents)
        for move, successor in successors(state):
            if successor not in parents:
                parents[successor] = (move, state)
                frontier.append(successor)
    return None


def _path_to(state: State, parents: dict[State, tuple[Move, State] | None]) -> list[Move]:
    moves = []
    link = parents[state]
    while link is not None:
        move, parent = link
        moves.append(move)
        link = parents[parent]
    return moves[::-1]


class GridWorld(gymnasium.Env[str, str]):
    """Handles turns of several moves, and the move budget. A subclass generates boards, and says what a move does."""

    in_process = True
    self_contained = True  # each observation shows the whole task

    def __init__(
        self, split: str, rules: str, moves_per_turn: int, max_moves: int | None, splits: Sequence[str] = SPLITS
    ) -> None:
        require_choice("split", split, splits)
        require_integer("moves_per_turn", moves_per_turn, 1, 100)
        self.split = split
        self._moves_per_turn = moves_per_turn
        self._max_moves = max_moves

        self.instructions = rules
        action_letters = string.ascii_lowercase
        if moves_per_turn > 1:
            self.instructions += f" Give up to {moves_per_turn} moves at a time, separated by ||, as in: up || left."
            action_letters += " |"
        if max_moves is not None:
            require_integer("max_moves", max_moves, 1, 100_000)
            self.instructions += f" You have {max_moves} moves in all."

        longest_action = _SEPARATOR.join(["right"] * moves_per_turn)
        self.observation_space = gymnasium.spaces.Text(4096, charset=string.printable + "√")
        self.action_space = gymnasium.spaces.Text(len(longest_action), min_length=2, charset=action_letters)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        board_seed = self.np_random.integers(2**62) if seed is None else seed
        board_rng = random.Random(f"{self.split} {board_seed}")
        self._set_up(seed, board_rng)
        self._moves_made = 0
        rollout_seed = (options or {}).get("rollout_seed")
        self._rollout_rng = board_rng if rollout_seed is None else random.Random(int(rollout_seed))
        return self._observe() + self._budget_line(), self._info()

    def step(self, action: str) -> StepResult:
        words = self._words_of(action)
        # As in RAGEN, an unknown word makes the turn invalid, but the moves beside it are played.
        moves = [word for word in words if word in MOVES]
        result = self._play(moves) if moves else self._apply(None)
        truncated = not result.terminated and self._is_out_of_moves()
        info = self._info() | {"valid": moves == words, "success": result.won}
        return self._observe() + self._budget_line(), result.reward, result.terminated, truncated, info

    def expert(self) -> str:
        return _SEPARATOR.join(self._best_moves()[: self._moves_per_turn])

    def _words_of(self, action: str) -> list[str]:
        parts = action.split("||") if self._moves_per_turn > 1 else [action]
        return [part.strip().lower() for part in parts[: self._moves_per_turn]]

    def _play(self, moves: list[str]) -> MoveResult:
        """Make the moves until the episode ends, and add up their rewards."""
        total = MoveResult(reward=0.0, terminated=False, won=False)
        for move in moves:
            if total.terminated or self._is_out_of_moves():
                break
            result = self._apply(move)
            total = MoveResult(total.reward + result.reward, result.terminated, result.won)
            self._moves_made += 1
        return total

    def _is_out_of_moves(self) -> bool:
        return self._moves_made == self._max_moves

    def _budget_line(self) -> str:
        if self._max_moves is None:
            return ""
        return f"\nMoves left: {self._max_moves - self._moves_made}"

    def _info(self) -> dict[str, Any]:
        return {"state": self._board() + self._budget_line(), "actions": list(MOVES)}

    def _set_up(self, seed: int | None, rng: random.Random) -> None:
        for _ in range(ATTEMPTS):
            if self._try_board(rng):
                return
        raise SetupError(f"{type(self).__name__} found no {self.split} board in {ATTEMPTS} tries. Ease its options.")

    def _observe(self) -> str:
        return self._board()

    def _board(self) -> str:
        """The board as text, with a character for each cell."""
        raise NotImplementedError

    def _best_moves(self) -> list[str]:
        """One or more moves that the expert would make without looking at the board in between."""
        raise NotImplementedError

    def _try_board(self, rng: random.Random) -> bool:
        """Set up a random board, and say whether it is solvable and belongs to this split."""
        raise NotImplementedError

    def _apply(self, move: str | None) -> MoveResult:
        """Make one move. None stands for an invalid action."""
        raise NotImplementedError
