"""What is logged about a step. docs/runs.md says what each metric means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import pstdev
from typing import Any

import torch
from torch import Tensor

from arl_trainer.algorithms.filters import spread
from arl_trainer.core.records import (
    Collected,
    Episode,
    Passes,
    Samples,
    Scores,
    UpdateStats,
    episodes_of,
    scored_returns,
    trained_turns,
    turns_of,
    with_losses,
)

LOW_RATIO = -0.003  # the mean log-ratio at which ARLArena's mask drops a bad turn


def _mean(values: Iterable[float]) -> float:
    values = list(values)
    return sum(values) / len(values) if values else math.nan


def outcome_metrics(prefix: str, played: Sequence[Episode]) -> dict[str, float]:
    """The score is over every episode, and one that failed is lost. An environment that tells no success gets none."""
    played = with_losses(played)
    whole = [episode for episode in played if not episode.failed]
    told = [episode for episode in played if episode.success is not None]
    metrics = {"success": _mean(bool(episode.success) for episode in told)} if told else {}
    metrics |= {
        "return": _mean(scored_returns(played)),
        "turns": _mean(len(episode.turns) for episode in whole),
        "valid": _mean(turn.valid for turn in turns_of(whole)),
        "context_limit": _mean(episode.ending == "context_limit" for episode in whole),
        "episodes": len(whole),
        "failed": len(played) - len(whole),
    }
    if any(episode.score is not None for episode in whole):
        metrics["score"] = _mean(episode.score or 0.0 for episode in played)
    by_type = defaultdict(list)
    for episode in told:
        if episode.task_type is not None:
            by_type[f"success/{episode.task_type}"].append(bool(episode.success))
    metrics |= {name: _mean(by_type[name]) for name in sorted(by_type)}
    metrics = {f"{prefix}/{name}": value for name, value in metrics.items()}
    for label in sorted({episode.env for episode in played if episode.env is not None}):
        own = [replace(episode, env=None) for episode in played if episode.env == label]
        metrics |= outcome_metrics(f"{prefix}/env/{label}", own)
    return metrics


def validation_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    metrics = outcome_metrics("validation", episodes)
    names = [f"validation/{name}" for name in ("success", "return", "valid", "episodes", "failed")]
    spread_of_returns = {"validation/return_std": pstdev(scored_returns(episodes))}
    return {name: metrics[name] for name in names if name in metrics} | spread_of_returns


def pass_at_k(episodes: Sequence[Episode], k: int) -> float:
    """The share of tasks won at least once. Each task's k episodes stand together."""
    tasks = (episodes[first : first + k] for first in range(0, len(episodes), k))
    return _mean(any(one.success for one in task) for task in tasks if task[0].success is not None)


def training_metrics(
    step: int, collected: Collected, passes: Passes, samples: Samples, stats: UpdateStats
) -> dict[str, float]:
    episodes = episodes_of(collected.played)
    turns = turns_of(episodes)
    spreads = [spread(group.returns) for group in collected.played]
    before = passes.old_policy or _joined(stats.scores, passes.idle)  # a lone update ran on the old policy
    lengths = torch.tensor([len(turn.reply) for turn in trained_turns(collected.kept)])
    moved, advantages = (
        _by_turn(one, lengths) for one in (stats.scores.logprobs - before.logprobs, samples.advantages)
    )
    assert samples.rollout_logprobs is not None
    metrics = outcome_metrics("train", episodes + collected.failed) | {
        "return_std": _mean(spreads),
        "mixed_groups": _mean(value > 0 for value in spreads),
        "well_formed": _mean(turn.well_formed for turn in turns),
        "reply_tokens": _mean(len(turn.reply) for turn in turns),
        "cut_off": _mean(turn.cut_off for turn in turns),
        "action_tokens": len(samples.advantages),
        "policy_lag": _mean(step - 1 - turn.version for turn in turns),
        "entropy": before.entropy.mean().item(),
        "logprob_gap": (before.logprobs - samples.rollout_logprobs).abs().mean().item(),
        "loss": _mean(stats.losses),
        "clipped": _mean(stats.clipped),
        "clipped_first": stats.clipped[0],
        "low_ratio_negative": ((advantages < 0) & (moved < LOW_RATIO)).float().mean().item(),
        "grad_norm": _mean(stats.grad_norms),
        "skipped_updates": sum(not math.isfinite(norm) for norm in stats.grad_norms + stats.critic_grad_norms),
    }
    if stats.loss_scale is not None:
        metrics["loss_scale"] = stats.loss_scale
    if passes.reference is not None:
        metrics["kl"] = (before.logprobs - passes.reference.logprobs).mean().item()
    if samples.value_targets is not None and samples.old_values is not None:
        unexplained = (samples.value_targets - samples.old_values).var(correction=0)
        metrics["explained_variance"] = 1 - (unexplained / samples.value_targets.var(correction=0)).item()
        metrics |= {"value_loss": _mean(stats.value_losses), "critic_grad_norm": _mean(stats.critic_grad_norms)}
    if strategies := [turn for group in collected.played for turn in group.strategies]:
        metrics["strategy_tokens"] = _mean(len(turn.reply) for turn in strategies)
        metrics |= {"judged": _mean(one.judged for one in episodes), "flagged": _mean(one.flagged for one in turns)}
    return metrics


def _joined(trained: Scores, idle: Scores | None) -> Scores:
    if idle is None:
        return trained
    return Scores(logprobs=trained.logprobs + idle.logprobs, entropy=trained.entropy + idle.entropy)


def _by_turn(values: Tensor, lengths: Tensor) -> Tensor:
    return torch.segment_reduce(values.double(), "mean", lengths=lengths)


def readable(episodes: Sequence[Episode], samples: Samples | None = None) -> Iterator[dict[str, Any]]:
    """Episodes as text. With the samples made from them, each turn also shows its mean advantage."""
    advantages = None
    if samples is not None:
        lengths = torch.tensor([len(turn.reply) for turn in turns_of(episodes)])
        advantages = iter(_by_turn(samples.advantages[: lengths.sum()], lengths).tolist())
    for episode in with_losses(episodes):
        turns = [
            {"observation": turn.observation, "reply": turn.text, "action": turn.action}
            | {"valid": turn.valid, "reward": turn.reward, "tokens": len(turn.reply)}
            | ({} if advantages is None else {"advantage": round(next(advantages), 6)})
            | ({"flagged": True} if turn.flagged else {})
            for turn in episode.turns
        ]
        summary = {"task": episode.task, "success": episode.success, "return": episode.total_reward}
        summary |= {
            key: value
            for key in ("task_type", "score", "env", "strategy")
            if (value := getattr(episode, key)) is not None
        }
        yield summary | {"ending": episode.ending, "turns": turns, "last_observation": episode.last_observation}
