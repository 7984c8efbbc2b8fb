"""Repairs optimizer state that Megatron-Core 0.16 saved at the wrong offsets.

Its `fully_reshardable` format dropped the padding between gradient buckets, and then cut the parameters out as if it
were there. So in each later bucket, the master weights and both moments stand too early by the padding's length.
The policy's own weights are right. They show the length, since each master must round to its weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
ALIGNMENT = 64  # each parameter starts on a multiple of this
LONGEST_SHIFT = 1 << 17  # buckets are padded to lcm(128, data-parallel size)
WINDOW = 1 << 12  # the entries that decide the shift
LEAST_AGREEMENT = 0.9  # the share of them that must match, since some were never saved


class Slot(NamedTuple):
    """A parameter of one bucket."""

    weight: Tensor
    offset: int  # from the bucket's start
    state: dict[str, Tensor]  # "param" for the master, and the moments


def is_consistent(slots: Sequence[Slot]) -> bool:
    """Whether every master weight of the bucket rounds to the model's own."""
    return all(_rounds_to(slot.state["param"].flatten(), _flat(slot.weight)).all() for slot in slots)


def repair(slots: Sequence[Slot]) -> int | None:
    """Move the bucket's state back in place, and return how many entries were never saved.

    Those take their master from the weight, and their moments start from 0. None means that no shift fits.
    """
    shift = _find_shift(slots)
    if shift is None:
        return None
    for name in ("param", *MOMENTS):
        shifted = _laid_out(slots, name, shift)
        for slot in slots:
            slot.state[name] = shifted[slot.offset : slot.offset + slot.weight.numel()]
    total_lost = 0
    for slot in slots:
        weight = _flat(slot.weight)
        lost = ~_rounds_to(slot.state["param"], weight)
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
        agreement = _rounds_to(candidates, stretch).float().mean()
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


def _rounds_to(masters: Tensor, weights: Tensor) -> Tensor:
    return masters.to(weights.dtype) == weights
