"""TextWorld's generated quests."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from arl_envs.errors import require, require_integer
from arl_envs.game import TextGame, digest
from arl_envs.resources import require_extra
from arl_envs.splits import SPLITS
from arl_envs.textworld.games import Series

# The interpreter has commands of its own, which write files, undo moves or wait for a yes. So only these reach it.
_VERBS = (
    "close|drop|eat|examine|go|insert|inventory|lock|look|open|put|take|unlock"
    "|get|pick|place|read|shut|goal|north|south|east|west|[nsewilx]"
)
_ONE_COMMAND = re.compile(rf"({_VERBS})( (?!(and|then)\b)[a-z0-9'-]+)*")
_LONGEST = 198  # the interpreter's buffer
_REFUSED = "That is not a command here. Give one command that acts in the game."


class TextWorld(TextGame):
    call_timeout = 600  # a reset may have to compile its game
    instructions = (
        "You are playing a text adventure, with a task to do. On each turn, give one command, such as: look, "
        "inventory, go north, examine X, open X, close X, take X, take X from Y, drop X, put X on Y, insert X into Y, "
        "lock X with Y, unlock X with Y, eat X."
    )

    def __init__(
        self,
        split: str = "train",
        game: str = "custom",
        rooms: int | None = None,
        objects: int | None = None,
        quest_length: int | None = None,
        num_tasks: int = 8,
        reward: str = "sparse",
    ) -> None:
        super().__init__()
        require(split in SPLITS, "split", split, " or ".join(SPLITS))
        require(game in ("custom", "simple"), "game", game, "custom or simple")
        require(reward in ("sparse", "dense"), "reward", reward, "sparse or dense")
        require_integer("num_tasks", num_tasks, 1, 1_000_000)
        for option, value in {"rooms": rooms, "objects": objects, "quest_length": quest_length}.items():
            if value is not None:
                require(game == "custom", option, value, "left out, since the simple game has a fixed house")
                require_integer(option, value, 1, 50)
        require_extra("textworld", "textworld", "filelock")
        self._series = Series(split, (rooms or 2, objects or 3, quest_length or 4) if game == "custom" else None)
        self.num_tasks, self._dense = num_tasks, reward == "dense"
        self._env: Any = None
        self._file: Path | None = None

    def build_all(self, processes: int | None = None) -> list[Path]:
        """Build every game of this split that the cache lacks, by default on every core. Returns all their files."""
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            return list(pool.map(self._series.build, range(self.num_tasks)))

    def _begin(self, task: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        import textworld

        file = self._series.build(task)
        if file != self._file:
            self.close()
            wanted = textworld.EnvInfos(facts=True, admissible_commands=True, policy_commands=True, moves=True)
            self._env, self._file = textworld.start(str(file), wanted), file
            self._env.seed(1)  # by default it is the time
        self._now = self._env.reset()
        self._steps_at_start, self._score = len(self._now["policy_commands"]), 0.0
        return _without_prompt(self._now.feedback.rpartition("$$")[2]), self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        command, before, score = " ".join(action.lower().split()).removesuffix("."), self._now, self._score
        listed = command in map(str.lower, before["admissible_commands"])
        if before["won"] or before["lost"]:  # the interpreter now takes only restart, restore, undo and quit
            return "The game is over.", 0.0, True, False, self._info() | {"valid": False, "success": before["won"]}
        if not listed and (len(command) > _LONGEST or not _ONE_COMMAND.fullmatch(command)):
            return _REFUSED, 0.0, False, False, self._info() | {"valid": False, "success": False}
        self._now, _, ended = self._env.step(command)
        won, valid = self._now["won"], listed or command == "goal" or self._now["moves"] > before["moves"]
        self._score = 1.0 if won else max(score, self._share_of_points())
        reward = self._score - score if self._dense else float(won)
        info = self._info() | {"valid": valid, "success": won}
        return _without_prompt(self._now.feedback), reward, ended, False, info

    def expert(self) -> str:
        """The game's own next step. Where the quest can no longer be won, any command is as good as another."""
        return next(iter(self._now["policy_commands"]), "look")

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = self._file = None

    def _share_of_points(self) -> float:
        if self._series.shape is None:
            return self._now["score"] / self._now["max_score"]
        # A custom game keeps its points for the end, so each step of its solution counts as one.
        left = len(self._now["policy_commands"])
        return (self._steps_at_start - left) / self._steps_at_start if left else 0.0

    def _info(self) -> dict[str, Any]:
        return {
            "task": self._now["objective"],
            "actions": list(self._now["admissible_commands"]),
            "state": digest(sorted(map(str, self._now["facts"]))),
            "score": self._score,
        }


def _without_prompt(text: str) -> str:
    """Drops the input prompt and the status line after it, whose move counter would make every state look new."""
    text = re.split(r"^>|^Would you like to RESTART", text, maxsplit=1, flags=re.MULTILINE)[0]
    return re.sub(r"\n{3,}", "\n\n", text).strip()
