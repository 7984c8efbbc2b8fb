"""The user's own reward, estimator or filter, named file.py:function, and the read-only views that it gets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from arl_trainer.algorithms.penalties import penalty
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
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
