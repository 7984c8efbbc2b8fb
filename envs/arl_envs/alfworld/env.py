"""ALFWorld's household tasks, as text games."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from arl_envs.alfworld.games import FOLDERS, TASK_TYPES, find_games, read_game
from arl_envs.errors import SetupError, parse_choices, require, require_boolean
from arl_envs.game import StepResult, TextGame, digest
from arl_envs.resources import data_path, require_extra

if TYPE_CHECKING:
    from arl_envs.alfworld.engine import Engine

_idle_engines: list["Engine"] = []  # those of closed environments, for the next ones to reuse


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
        require_boolean("hide_help", hide_help)
        chosen = parse_choices("task_types", task_types, TASK_TYPES)
        require_extra("alfworld", "alfworld", "textworld", "fast_downward")
        root = data_path("alfworld", data).resolve()
        self.games = [game for game in find_games(root, split) if game.task_type in chosen]
        if not self.games:
            raise SetupError(
                f"{root} has no solvable {FOLDERS[split]} game of the types {', '.join(chosen)}. "
                "Each is a file TASK/TRIAL/game.tw-pddl. Run `arl data alfworld`, or choose other task_types."
            )
        self.num_tasks = len(self.games)
        self._hide_help = hide_help
        self._engine: Engine | None = None

    def _begin(self, task: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        from arl_envs.alfworld.engine import Engine

        if self._engine is None:
            self._engine = _idle_engines.pop() if _idle_engines else Engine()
        self._game = self.games[task]
        self._update(self._engine.start(read_game(self._game.path)))
        self._task = self._text.partition("Your task is to: ")[2].strip()
        self._plan: list[str] = []
        return self._text, self._info()

    def step(self, action: str) -> StepResult:
        command = action.strip()
        if command not in self._commands:
            return "Nothing happens.", 0.0, self._won, False, self._info() | {"valid": False, "success": self._won}
        state_before = self._state
        self._update(self._running_engine().step(command))
        if self._plan and self._plan[0] == command:
            del self._plan[0]
        elif self._state != state_before:
            self._plan = []
        return self._text, float(self._won), self._won, False, self._info() | {"valid": True, "success": self._won}

    def expert(self) -> str:
        """The planner's next action. It plans again only after another action has changed the state."""
        if not self._plan:
            self._plan = self._running_engine().plan()
        if not self._plan:
            raise RuntimeError(f"The planner found nothing to do in {self._game.path}.")
        return self._plan[0]

    def close(self) -> None:
        if self._engine is not None:
            _idle_engines.append(self._engine)
            self._engine = None

    def _running_engine(self) -> "Engine":
        if self._engine is None:
            raise RuntimeError("No game is running. Call reset first.")
        return self._engine

    def _update(self, game_state: Any) -> None:
        self._text: str = game_state.feedback
        self._commands: list[str] = game_state["admissible_commands"]
        self._won = bool(game_state["won"])
        self._state: str = _state_key(game_state["_facts"])

    def _info(self) -> dict[str, Any]:
        actions = list(self._commands)
        if self._hide_help:
            actions = [action for action in actions if action != "help"]
        return {"task": self._task, "task_type": self._game.task_type, "actions": actions, "state": self._state}


def _state_key(facts: Iterable[Any]) -> str:
    """Equal for two states of the house that are the same, by whichever route the agent came."""
    lines = []
    for fact in facts:
        only_records_the_route = fact.name == "checked" or fact.name.startswith("not_")
        if not only_records_the_route:
            lines.append(" ".join((fact.name, *fact.names)))
    return digest(sorted(lines))
