"""The user's own reward, estimator or filter, named file.py:function, and the read-only views that it gets."""

import math
import pkgutil
import runpy
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from arl_trainer.algorithms.penalties import penalty
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError, suggest
from arl_trainer.core.records import Episode


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnView:
    observation: str
    reply: str
    reasoning: str
    action: str
    valid: bool
    tokens: int
    reward: float
    penalty: float


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeView:
    goal: str
    turns: tuple[TurnView, ...]
    last_observation: str
    success: bool
    total_reward: float


def view(episode: Episode, config: Config, *, scale: float = 1.0) -> EpisodeView:
    turns = tuple(
        TurnView(
            observation=turn.observation,
            reply=turn.text,
            reasoning=_reasoning(turn.text),
            action=turn.action,
            valid=turn.valid,
            tokens=len(turn.reply),
            reward=scale * turn.reward,
            penalty=penalty(turn, config.algorithm, config.rollout.max_tokens),
        )
        for turn in episode.turns
    )
    return EpisodeView(
        goal=episode.goal,
        turns=turns,
        last_observation=episode.last_observation,
        success=bool(episode.success),
        total_reward=scale * episode.total_reward,
    )


def is_plugin(name: str) -> bool:
    return ":" in name


def check_plugins(config: Config) -> None:
    """Load them afresh, and then keep them, so that an edit reaches only the next run."""
    _load.cache_clear()
    for name in filter(is_plugin, (config.reward.source, config.algorithm.estimator, config.algorithm.filter)):
        _load(name)


def call(name: str, argument: Any) -> Any:
    function = _load(name)
    try:
        return function(argument)
    except Exception as error:
        raise UsageError(f"{name} raised {_describe(error)}") from None


def numbers(name: str, result: Any, count: int) -> float | Sequence[float]:
    """Check that a result is one finite number, or one for each of `count` turns."""
    result = result.tolist() if hasattr(result, "tolist") else result
    listed = isinstance(result, Iterable) and not isinstance(result, str)
    values = list(result) if listed else [result]
    finite = all(isinstance(value, int | float) or hasattr(value, "__float__") for value in values)
    if not finite or not all(map(math.isfinite, values)) or (listed and len(values) != count):
        raise UsageError(
            f"{name} gave {result!r:.200} for an episode of {count} turn(s). Give a finite number, or one a turn."
        )
    return [float(value) for value in values] if listed else float(values[0])


def _reasoning(reply: str) -> str:
    """The chat template may have opened the thought, so only its end must be in the reply."""
    thought, closed, _ = reply.partition("</think>")
    return thought.rpartition("<think>")[2].strip() if closed or "<think>" in thought else ""


@cache
def _load(name: str) -> Callable[[Any], Any]:
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"The file of {name} does not exist. Paths start from {Path.cwd()}.")
    try:
        names = runpy.run_path(place) if place.endswith(".py") else vars(pkgutil.resolve_name(place))
    except Exception as error:
        raise UsageError(f"{place} cannot be imported: {_describe(error)}") from None
    if not callable(names.get(attribute)):
        functions = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{place} has no function {attribute!r}. {suggest(attribute, functions) * bool(functions)}")
    return names[attribute]


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__ and not frame.filename.startswith("<frozen ")]
    return "".join([*traceback.format_exception_only(error), *traceback.format_list(theirs[-6:])]).rstrip()
