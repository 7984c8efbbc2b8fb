"""ALFWorld's household tasks, as text games."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from arl_envs.alfworld.games import FOLDERS, TASK_TYPES, find_games, read_game
from arl_envs.errors import SetupError, require
from arl_envs.game import TextGame, digest, names_in
from arl_envs.resources import data_path, require_extra

if TYPE_CHECKING:
    from arl_envs.alfworld.engine import Engine

_idle_engines: list["Engine"] = []


class AlfWorld(TextGame):
    instructions = (
        "You are in a household, with a task to do. On each turn, give one of the admissible actions, exactly as it is "
        "written. You can carry one object at a time."
    )

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        split: str = "train",
        task_types: str | Sequence[str] = TASK_TYPES,
        hide_help: bool = False,
    ) -> None:
        super().__init__()
        require(split in FOLDERS, "split", split, f"one of: {', '.join(FOLDERS)}")
        require(type(hide_help) is bool, "hide_help", hide_help, "true or false")
        chosen = names_in("task_types", task_types, TASK_TYPES)
        require_extra("alfworld", "alfworld", "textworld", "fast_downward")
        root = data_path("alfworld", data).resolve()
        self.games = [game for game in find_games(root, split) if game.task_type in chosen]
        if not self.games:
            raise SetupError(
                f"{root} has no solvable {FOLDERS[split]} game of the types {', '.join(chosen)}. "
                "Each is a file TASK/TRIAL/game.tw-pddl. Run `arl data alfworld`, or choose other task_types."
            )
        self.num_tasks, self._hide_help = len(self.games), hide_help
        self._engine: Engine | None = None

    def _begin(self, task: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        from arl_envs.alfworld.engine import Engine

        self._engine = self._engine or (_idle_engines.pop() if _idle_engines else Engine())
        self._game = self.games[task]
        self._view(self._engine.start(read_game(self._game.path)))
        self._task = self._text.partition("Your task is to: ")[2].strip()
        self._plan: list[str] = []
        return self._text, self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        command, before = action.strip(), self._state
        valid = command in self._commands
        if not valid:
            return "Nothing happens.", 0.0, self._won, False, self._info() | {"valid": False, "success": self._won}
        self._view(self._running().step(command))
        if self._plan[:1] == [command]:
            del self._plan[0]
        elif self._state != before:
            self._plan = []
        return self._text, float(self._won), self._won, False, self._info() | {"valid": True, "success": self._won}

    def expert(self) -> str:
        """The planner's next action. It plans again only after another action has changed the state."""
        if not self._plan:
            self._plan = self._running().plan()
        if not self._plan:
            raise RuntimeError(f"The planner found nothing to do in {self._game.path}.")
        return self._plan[0]

    def close(self) -> None:
        if self._engine is not None:
            _idle_engines.append(self._engine)
            self._engine = None

    def _running(self) -> "Engine":
        if self._engine is None:
            raise RuntimeError("No game is running. Call reset first.")
        return self._engine

    def _view(self, state: Any) -> None:
        self._text: str = state.feedback
        self._commands: list[str] = state["admissible_commands"]
        self._won = bool(state["won"])
        # The facts left out only record where the agent has been, and what it has looked at.
        facts = (fact for fact in state["_facts"] if fact.name != "checked" and not fact.name.startswith("not_"))
        self._state: str = digest(sorted(" ".join((fact.name, *fact.names)) for fact in facts))

    def _info(self) -> dict[str, Any]:
        actions = [command for command in self._commands if command != "help" or not self._hide_help]
        return {"task": self._task, "task_type": self._game.task_type, "actions": actions, "state": self._state}
