"""ScienceWorld's school science experiments."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from arl_envs.errors import require
from arl_envs.game import TextGame, digest, names_in
from arl_envs.resources import require_extra
from arl_envs.scienceworld.simulator import Simulator, describe, find_java

_SPLITS = ("train", "dev", "test")
_SIMPLIFICATIONS = ("easy", "teleportAction", "selfWateringFlowerPots", "openContainers", "openDoors")
_UNKNOWN = "No known action matches that input."
_LONGEST = 1000


class ScienceWorld(TextGame):
    episodes_per_worker = 4  # each has a JVM

    def __init__(
        self,
        split: str = "train",
        tasks: str | Sequence[str] | None = None,
        simplifications: str | Sequence[str] = (),
        reward: str = "dense",
    ) -> None:
        super().__init__()
        require(split in _SPLITS, "split", split, f"one of: {', '.join(_SPLITS)}")
        require(reward in ("sparse", "dense"), "reward", reward, "sparse or dense")
        eased = names_in("simplifications", simplifications, _SIMPLIFICATIONS) if simplifications else []
        require_extra("scienceworld", "scienceworld", "filelock")
        from scienceworld.constants import ID2TASK

        chosen = list(ID2TASK) if tasks is None else names_in("tasks", tasks, [*ID2TASK.values(), *ID2TASK])
        names = tuple(name for number, name in ID2TASK.items() if number in chosen or name in chosen)
        find_java()
        self._simplifications, self._dense = ",".join(sorted(set(eased))), reward == "dense"
        described = describe(names, self._simplifications)
        # The tasks take turns, so that a short evaluation meets all of them.
        rounds = zip_longest(*([(name, variation) for variation in described[name][split]] for name in names))
        self.variations: list[tuple[str, int]] = [pair for pairs in rounds for pair in pairs if pair]
        self.num_tasks = len(self.variations)
        templates = sorted({template for task in described.values() for template in task["actions"]})
        self.instructions = (
            "You are in a house with a science task to do. On each turn, give one action. Focus only on what the task "
            "names, since focusing on anything else fails it. If asked which of several actions you meant, give its "
            f"number. These are the actions, where OBJ is an object or a place: {', '.join(templates)}."
        )
        self._simulator: Simulator | None = None

    def _begin(self, task: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if self._simulator is None or not self._simulator.alive:
            self.close()
            self._simulator = Simulator()
        self._server, self._variation = self._simulator.server, self.variations[task]
        self._played: list[str] = []
        self._gold: list[str] | None = None
        text = self._load(gold=False)
        self._task, self._score = self._server.getTaskDescription(), 0.0
        return text, self._info(text)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._simulator is None or not self._simulator.alive:
            raise RuntimeError("ScienceWorld's JVM has exited. A reset starts another.")
        command = action.strip()
        text = self._server.step(command) if command.isprintable() and len(command) <= _LONGEST else _UNKNOWN
        # An unknown action is no deviation, but the gold path must get past any that it holds itself.
        if text != _UNKNOWN or [command] == (self._gold or [])[len(self._played) :][:1]:
            self._played.append(command)
        points, before = round(100 * self._server.getScore()), self._score
        self._score, won = max(points, 0) / 100, points >= 100  # a failed task has -100
        ended = won or points < 0 or self._server.getCompleted()
        info = self._info(text) | {"valid": text != _UNKNOWN, "success": won}
        return text, self._score - before if self._dense else float(won), ended, False, info

    def expert(self) -> str:
        """The next action of the simulator's gold path, which holds only from the start."""
        if self._gold is None:  # finding it takes seconds and a new load, so a reset does not
            self._load(gold=True)
            self._gold = [command.strip() for command in self._server.getGoldActionSequence()]
            for command in self._played:
                self._server.step(command)
        if self._played != self._gold[: len(self._played)]:
            raise RuntimeError("ScienceWorld's expert cannot take over once the episode has left its gold path.")
        if len(self._played) == len(self._gold):
            raise RuntimeError("The gold path of {} {} has no more actions.".format(*self._variation))
        return self._gold[len(self._played)]

    def close(self) -> None:
        if self._simulator is not None:
            self._simulator.close()
            self._simulator = None

    def _load(self, gold: bool) -> str:
        self._server.load(*self._variation, self._simplifications, gold)
        return self._server.step("look around")

    def _info(self, text: str) -> dict[str, Any]:
        question = text if text.startswith("Ambiguous request") else ""  # it changes what the next action means
        state = digest([self._server.freeActionLook(), self._server.freeActionInventory(), str(self._score), question])
        return {"task": self._task, "task_type": self._variation[0], "state": state, "score": self._score}
