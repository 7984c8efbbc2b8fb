"""Estimates how many turns rounding alone puts outside the clip band. docs/precision.md gives the method."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from arl_kernels import LossConfig
from arl_trainer.core.records import Turn
from arl_trainer.learner.packing import Layout, Minibatch, pack

SAMPLE_SHARE = 0.04  # of the tokens of one forward pass. A step's passes cost at least four
SAMPLE_TURNS = 64


def pack_sample(turns: Sequence[Turn], logprobs: Tensor, layout: Layout, step_tokens: int) -> Minibatch:
    """Pack the few turns that show the most rounding for their cost. There is at least one."""
    costs = torch.tensor([len(turn.prompt) + len(turn.reply) for turn in turns])
    worth = _sum_by_turn(_sensitivity(logprobs), turns) / costs
    members = worth.argsort(descending=True, stable=True)[:SAMPLE_TURNS].tolist()
    (sample,) = pack(turns, [members], layout)
    while len(members) > 1 and sample.distinct_tokens > SAMPLE_SHARE * step_tokens:
        members = members[: len(members) // 2]
        (sample,) = pack(turns, [members], layout)
    return sample


@contextmanager
def rounded_anew(embedding: torch.nn.Module | None) -> Iterator[None]:
    """Move the embeddings as much as another rounding of them would. Every later rounding then falls differently."""
    if embedding is None:
        yield
        return
    with embedding.register_forward_hook(lambda _module, _inputs, states: _dithered(states)):
        yield


def share_outside(turns: Sequence[Turn], logprobs: Tensor, again: Tensor, sample: Minibatch, loss: LossConfig) -> float:
    """From the sample's log-probs under another rounding, the expected share of all turns outside the band."""
    starts = list(accumulate((len(turn.reply) for turn in turns), initial=0))
    places = [place for number in sample.members for place in range(starts[number], starts[number + 1])]
    sensitivity = _sensitivity(logprobs)
    squared_change = (again[places] - logprobs[places]).double().square().sum()
    variance = sensitivity * squared_change / sensitivity[places].sum()
    lengths = torch.tensor([len(turn.reply) for turn in turns])
    turn_variance = _sum_by_turn(variance, turns) / lengths**2
    if loss.objective == "gspo":
        chances = _chance_outside(turn_variance, loss)
    else:  # each token has a ratio of its own, and a turn counts if any of them is outside
        log_chance_inside = torch.log1p(-_chance_outside(variance, loss))
        chances = 1 - _sum_by_turn(log_chance_inside, turns).exp()
    if loss.seq_mask_delta is not None:  # one more lower bound, on a turn's mean log-ratio
        chances = chances.maximum(torch.special.ndtr(-loss.seq_mask_delta / turn_variance.sqrt().clamp(min=1e-30)))
    return chances.mean().item()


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
    spread = variance.sqrt().clamp(min=1e-30)
    low, high = torch.tensor([-loss.clip_low, loss.clip_high], dtype=torch.float64).log1p()
    return torch.special.ndtr(low / spread) + torch.special.ndtr(-high / spread)


def _sum_by_turn(values: Tensor, turns: Sequence[Turn]) -> Tensor:
    return torch.segment_reduce(values, "sum", lengths=torch.tensor([len(turn.reply) for turn in turns]))
