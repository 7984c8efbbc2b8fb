"""The base class of environments that have a numbered list of tasks."""

import hashlib
import string
from collections.abc import Iterable
from typing import Any

import gymnasium

# What `step` returns: the observation, the reward, terminated, truncated and the info.
StepResult = tuple[str, float, bool, bool, dict[str, Any]]


def digest(parts: Iterable[str]) -> str:
    """A short key for a game's state, which is the same in every process."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


class TextGame(gymnasium.Env[str, str]):
    """Turns a seed into a task's number. A subclass implements `_begin` and `step`."""

    instructions: str
    num_tasks: int

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Text(2**16, min_length=0, charset=string.printable)
        self.action_space = gymnasium.spaces.Text(256, min_length=0, charset=string.printable)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        return self._begin(choose_task(self, seed, self.num_tasks), options or {})

    def _begin(self, task: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Start an episode of the task, and return its first observation and info."""
        raise NotImplementedError


def choose_task(env: gymnasium.Env[str, str], seed: int | None, num_tasks: int) -> int:
    """The number of the task that a seed stands for. Without a seed, it is a random one."""
    if seed is None:
        return int(env.np_random.integers(num_tasks))
    return seed % num_tasks
