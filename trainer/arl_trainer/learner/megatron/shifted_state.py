"""Repairs optimizer state that Megatron-Core 0.16 saved at the wrong offsets.

Its `fully_reshardable` format dropped the padding between gradient buckets, and then cut the parameters out as if it
were there. So in each later bucket, the master weights and both moments stand too early by the padding's length.
The policy's own weights are right. They show the length, since each master must round to its weight.
"""

import warnings
from collections.abc import Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from arl_kernels.sizes import round_up
from arl_trainer.core.errors import UsageError
from arl_trainer.core.ranks import Ranks
from arl_trainer.learner.chunks import load_chunks
from arl_trainer.learner.megatron.optimizer import MOMENTS, STATE
from arl_trainer.learner.megatron.placement import Placement

ALIGNMENT = 64  # each parameter starts on a multiple of this
LONGEST_SHIFT = 1 << 17  # buckets are padded to lcm(128, data-parallel size)
WINDOW = 1 << 12  # the entries that decide the shift
LEAST_AGREEMENT = 0.9  # the share of them that must match, since some were never saved


class Slot(NamedTuple):
    """A parameter of one bucket."""

    weight: Tensor
    offset: int  # from the bucket's start
    state: dict[str, Tensor]  # "param" for the master, and the moments


def load_repaired(policy: Sequence[Placement], folder: Path, ranks: Ranks) -> dict[Tensor, dict[str, Tensor]]:
    """The whole state of each of this rank's parameters, on the host. The policy must be loaded already."""
    states = {one.parameter: {name: torch.empty(one.parameter.numel()) for name in STATE} for one in policy}
    chunks = [one.chunks(states[one.parameter][name], state=name) for one in policy for name in STATE]
    load_chunks(chain.from_iterable(chunks), folder)

    lost_here = [_repair(slots) for slots in _buckets(states) if not _is_consistent(slots)]
    lost_entries = list(chain.from_iterable(ranks.gather(lost_here)))
    if None in lost_entries:  # a bucket that no shift explains
        raise UsageError(
            f"The optimizer's state in {folder} does not match its weights. If an earlier release saved it with "
            "learner.pp above 1, resume once with the learner.tp and learner.pp of its config.toml, which "
            "repairs it. Otherwise move it away to resume from before it."
        )
    if ranks.is_first:
        warnings.warn(
            f"{folder} held optimizer state at the wrong offsets, which is now repaired. Up to {max(lost_entries)} "
            "entries of a rank's bucket were never saved, so their moments start from 0.",
            stacklevel=1,
        )
    return states


def _buckets(states: dict[Tensor, dict[str, Tensor]]) -> list[list[Slot]]:
    """The buckets of the run that saved: the parameters in reverse, with a tied embedding in a bucket of its own."""
    buckets = []
    for _, weights in groupby(reversed(states), key=lambda weight: getattr(weight, "shared_embedding", False)):
        slots = []
        offset = 0
        for weight in weights:
            slots.append(Slot(weight, offset, states[weight]))
            offset = round_up(offset + weight.numel(), ALIGNMENT)
        buckets.append(slots)
    return buckets


def _is_consistent(slots: Sequence[Slot]) -> bool:
    """Whether every master weight of the bucket rounds to the model's own."""
    return all(rounds_to(slot.state["param"], _flat(slot.weight)).all() for slot in slots)


def _repair(slots: Sequence[Slot]) -> int | None:
    """Move the bucket's state back in place, and return how many entries were never saved.

    Those take their master from the weight, and their moments start from 0. None means that no shift fits.
    """
    shift = _find_shift(slots)
    if shift is None:
        return None
    for name in STATE:
        shifted = _laid_out(slots, name, shift)
        for slot in slots:
            slot.state[name] = shifted[slot.offset : slot.offset + slot.weight.numel()]
    total_lost = 0
    for slot in slots:
        weight = _flat(slot.weight)
        lost = ~rounds_to(slot.state["param"], weight)
        slot.state["param"][lost] = weight[lost].float()
        for name in MOMENTS:
            slot.state[name][lost] = 0
        total_lost += int(lost.sum())
    if total_lost > shift * len(slots):  # more than this shift can explain
        return None
    return total_lost


def _find_shift(slots: Sequence[Slot]) -> int | None:
    """Compare a stretch of the largest weight with the masters that stand before it."""
    largest = max(slots, key=lambda slot: slot.weight.numel())
    weight = _flat(largest.weight)
    used = len(weight)
    if weight.any():  # leave out the vocabulary's padding, which is all zeros
        used = int(weight.nonzero()[-1]) + 1
    stretch = weight[max(0, used - WINDOW) : used]
    start = largest.offset + used - len(stretch)
    masters = _laid_out(slots, "param", 0)
    for shift in range(ALIGNMENT, min(start, LONGEST_SHIFT) + 1, ALIGNMENT):
        candidates = masters[start - shift : start - shift + len(stretch)]
        agreement = rounds_to(candidates, stretch).float().mean()
        if agreement > LEAST_AGREEMENT:
            return shift
    return None


def _laid_out(slots: Sequence[Slot], name: str, shift: int) -> Tensor:
    """The whole bucket, moved later by `shift`, with NaN where nothing was saved."""
    length = max(slot.offset + slot.weight.numel() for slot in slots)
    bucket = torch.full((shift + length,), torch.nan)
    for slot in slots:
        start = shift + slot.offset
        bucket[start : start + slot.weight.numel()] = slot.state[name].flatten()
    return bucket


def _flat(weight: Tensor) -> Tensor:
    return weight.detach().flatten().cpu()


def rounds_to(masters: Tensor, weights: Tensor) -> Tensor:
    return masters.to(weights.dtype) == weights
