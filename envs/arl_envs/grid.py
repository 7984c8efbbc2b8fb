"""What the generated grid worlds share: four moves, shortest paths, and boards that belong to one split."""

import random
import string
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import gymnasium

from arl_envs.errors import SetupError, require, require_integer
from arl_envs.splits import SPLITS

Cell = tuple[int, int]
State = TypeVar("State", bound=Hashable)
Move = TypeVar("Move")

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
ATTEMPTS = 5000


def shifted(cell: Cell, move: str, distance: int = 1) -> Cell:
    return cell[0] + distance * MOVES[move][0], cell[1] + distance * MOVES[move][1]


def shortest_path(
    start: State, successors: Callable[[State], Iterable[tuple[Move, State]]], is_goal: Callable[[State], bool]
) -> list[Move] | None:
    """Breadth-first search. None means that no goal can be reached."""
    parents: dict[State, tuple[Move, State] | None] = {start: None}
    frontier = deque([start])
    while frontier:
        state = frontier.popleft()
        if is_goal(state):
            path = []
            while (link := parents[state]) is not None:
                move, state = link
                path.append(move)
            return path[::-1]
        for move, following in successors(state):
            if following not in parents:
                parents[following] = move, state
                frontier.append(following)
    return None


class GridWorld(gymnasium.Env[str, str]):
    """A subclass draws boards, and says what a move does."""

    in_process = True
    self_contained = True  # each observation shows the whole task

    def __init__(
        self, split: str, rules: str, moves_per_turn: int, max_moves: int | None, splits: Sequence[str] = SPLITS
    ) -> None:
        require(split in splits, "split", split, " or ".join(splits))
        require_integer("moves_per_turn", moves_per_turn, 1, 100)
        self.split, self.instructions = split, rules
        self._moves_per_turn, self._max_moves = moves_per_turn, max_moves
        if moves_per_turn > 1:
            self.instructions += f" Give up to {moves_per_turn} moves at a time, separated by ||, as in: up || left."
        if max_moves is not None:
            require_integer("max_moves", max_moves, 1, 100_000)
            self.instructions += f" You have {max_moves} moves in all."
        self.observation_space = gymnasium.spaces.Text(4096, charset=string.printable + "√")
        letters = string.ascii_lowercase + (" |" if moves_per_turn > 1 else "")
        self.action_space = gymnasium.spaces.Text(9 * moves_per_turn - 4, min_length=2, charset=letters)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        source = random.Random(f"{self.split} {self.np_random.integers(2**62) if seed is None else seed}")
        self._set_up(seed, source)
        self._moves_made = 0
        rollout_seed = (options or {}).get("rollout_seed")
        self._chance = source if rollout_seed is None else random.Random(int(rollout_seed))
        return self._observe() + self._budget(), self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        words = [word.strip().lower() for word in (action.split("||") if self._moves_per_turn > 1 else [action])]
        words = words[: self._moves_per_turn]
        # As in RAGEN, an unknown word makes the turn invalid, but the moves beside it are played.
        moves = [word for word in words if word in MOVES]
        total, ended, won = (0.0, False, False) if moves else self._apply(None)
        for move in moves:
            if ended or self._moves_made == self._max_moves:
                break
            reward, ended, won = self._apply(move)
            total += reward
            self._moves_made += 1
        info = self._info() | {"valid": moves == words, "success": won}
        return self._observe() + self._budget(), total, ended, not ended and self._moves_made == self._max_moves, info

    def expert(self) -> str:
        return " || ".join(self._best_moves()[: self._moves_per_turn])

    def _budget(self) -> str:
        return "" if self._max_moves is None else f"\nMoves left: {self._max_moves - self._moves_made}"

    def _info(self) -> dict[str, Any]:
        return {"state": self._board() + self._budget(), "actions": list(MOVES)}

    def _set_up(self, seed: int | None, source: random.Random) -> None:
        if not any(self._draw(source) for _ in range(ATTEMPTS)):
            raise SetupError(
                f"{type(self).__name__} found no {self.split} board in {ATTEMPTS} tries. Ease its options."
            )

    def _observe(self) -> str:
        return self._board()

    def _board(self) -> str:
        raise NotImplementedError

    def _best_moves(self) -> list[str]:
        """One or more moves that the expert would make without looking at the board in between."""
        raise NotImplementedError

    def _draw(self, source: random.Random) -> bool:
        """Set up a random board, and say whether it is solvable and belongs to this split."""
        raise NotImplementedError

    def _apply(self, move: str | None) -> tuple[float, bool, bool]:
        """Return the reward, whether the episode ended, and whether it was won. None is an invalid action."""
        raise NotImplementedError
