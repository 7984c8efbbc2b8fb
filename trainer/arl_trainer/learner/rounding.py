"""Estimates how many turns rounding alone puts outside the clip band. docs/precision.md gives the method."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arl_kernels import LossConfig
from arl_trainer.core.shard import Shard
from arl_trainer.learner.dispatch import PackedStep
from arl_trainer.learner.packing import Layout, Minibatch, TurnNumbers, distinct_tokens, pack

SAMPLE_SHARE = 0.04  # of the tokens of one forward pass. A step's passes cost at least four
SAMPLE_TURNS = 64


class Probe(NamedTuple):
    """A sample of turns, scored under another rounding."""

    members: TurnNumbers
    logprobs: Tensor  # over the shard's action tokens


def pack_sample(packed: PackedStep, logprobs: Tensor, layout: Layout) -> tuple[TurnNumbers, Minibatch]:
    """Pack the few turns that show the most rounding for their cost. There is at least one."""
    shard = packed.shard
    costs = torch.tensor([turn.length for turn in shard.turns])
    worth = shard.gather_turns(shard.reduce_by_turn(_sensitivity(logprobs), "sum") / costs)
    members = worth.argsort(descending=True, stable=True)[:SAMPLE_TURNS].numpy()
    budget = SAMPLE_SHARE * shard.total(sum(minibatch.distinct_tokens for minibatch in packed.minibatches))
    while len(members) > 1 and shard.total(distinct_tokens(shard, members, layout)) > budget:
        members = members[: len(members) // 2]
    return members, pack(shard, members, layout)


@contextmanager
def rounded_anew(embedding: torch.nn.Module | None) -> Iterator[None]:
    """Move the embeddings as much as another rounding of them would. Every later rounding then falls differently."""
    if embedding is None:
        yield
        return
    with embedding.register_forward_hook(lambda _module, _inputs, states: _dithered(states)):
        yield


def share_outside(shard: Shard, logprobs: Tensor, probe: Probe, loss: LossConfig) -> float:
    """From the old policy's log-probs and the probe's, the expected share of all turns outside the band."""
    places = _places(shard, probe.members)
    sensitivity = _sensitivity(logprobs)
    squared_change = shard.total((probe.logprobs[places] - logprobs[places]).double().square().sum().item())
    sampled_sensitivity = shard.total(sensitivity[places].sum().item())
    variance = sensitivity * squared_change / sampled_sensitivity
    turn_variance = shard.reduce_by_turn(variance, "sum") / torch.from_numpy(shard.reply_lengths) ** 2
    if loss.objective == "gspo":
        chances = _chance_outside(turn_variance, loss)
    else:  # each token has an importance ratio of its own, and a turn counts if any of them is outside
        log_chance_inside = torch.log1p(-_chance_outside(variance, loss))
        chances = 1 - shard.reduce_by_turn(log_chance_inside, "sum").exp()
    if loss.seq_mask_delta is not None:  # one more lower bound, on a turn's mean log-ratio
        chance_masked = torch.special.ndtr(-loss.seq_mask_delta / _spread(turn_variance))
        chances = chances.maximum(chance_masked)
    return shard.gather_turns(chances).mean().item()


def _places(shard: Shard, members: TurnNumbers) -> list[int]:
    """Where the shard's part of these turns stands in its per-token arrays."""
    places: list[int] = []
    for index in np.searchsorted(shard.numbers, members[np.isin(members, shard.numbers)]):
        start = shard.starts[index]
        places += range(start, start + shard.reply_lengths[index])
    return places


def _dithered(states: Tensor) -> Tensor:
    """Two roundings of a number differ by a sixth of a squared step, on average. So one entry in six takes a step."""
    dithered = states.clone(memory_format=torch.contiguous_format)
    entries = dithered.view(-1)
    for first, direction in ((0, math.inf), (6, -math.inf)):
        chosen = entries[first::12]
        chosen.copy_(chosen.nextafter(torch.full_like(chosen, direction)))
    return dithered


def _sensitivity(logprobs: Tensor) -> Tensor:
    """A log-prob's variance under noise in the logits, up to a factor: about (1 - p)², so 0 for a sure token."""
    return logprobs.double().expm1().square().clamp(min=1e-12)


def _chance_outside(variance: Tensor, loss: LossConfig) -> Tensor:
    """Of a normal log-ratio around 0."""
    spread = _spread(variance)
    low, high = torch.tensor([-loss.clip_low, loss.clip_high], dtype=torch.float64).log1p()
    return torch.special.ndtr(low / spread) + torch.special.ndtr(-high / spread)


def _spread(variance: Tensor) -> Tensor:
    return variance.sqrt().clamp(min=1e-30)
