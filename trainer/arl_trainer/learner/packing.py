"""Splits a step's turns into minibatches, and packs each into forward passes that store a shared prefix once."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from arl_trainer.config.schema import Config
from arl_trainer.core.records import Group, Turn, trained_turns, units_of
from arl_trainer.core.seeds import derive_seed

TRAINING_COST = 3  # forward passes


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """What a learner asks of its packs."""

    pack_tokens: int
    branches: bool  # whether its attention takes a tree; if not, only turns that extend one another merge
    replica: int  # this rank's place among the data-parallel ones
    replicas: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class MicroBatch:
    """One forward pass: a forest of T tokens in depth-first order, with A action tokens in N turns. All int64."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T] each token's depth
    ends: Tensor  # [T] token i attends to j when j <= i < ends[j]
    predictors: Tensor  # [A] the token whose hidden state predicts each action token; may repeat
    labels: Tensor  # [A]
    places: Tensor  # [A] where each action token stands in the step's per-token arrays
    cu_seqlens: Tensor  # [N + 1] offsets into A, one span per turn

    @classmethod
    def empty(cls) -> "MicroBatch":
        """A pass with no action token, for a rank that must join the others' collectives."""
        return _Forest().batch()

    def sequence_bounds(self, length: int) -> Tensor:
        """The int32 offsets of a forest without branches. Padding up to `length` is one more sequence."""
        starts = (self.positions == 0).nonzero()[:, 0]
        return torch.cat([starts, starts.new_tensor(sorted({len(self.tokens), length}))]).int()

    def to(self, device: torch.device) -> Self:
        return type(self)(**{field.name: getattr(self, field.name).to(device) for field in fields(self)})


@dataclass(frozen=True, slots=True, kw_only=True)
class Minibatch:
    """One optimizer step. The counts cover every rank, and the batches are this rank's: at least one."""

    batches: tuple[MicroBatch, ...]
    members: tuple[int, ...]  # its turns' numbers, packed or not
    num_tokens: int
    num_turns: int
    distinct_tokens: int  # of the packed turns; prompts included, and a shared prefix counted once


def pack_step(groups: Sequence[Group], config: Config, layout: Layout, step: int) -> list[Minibatch]:
    # A growing chat stays in one minibatch, so that one pass serves all its turns.
    units = units_of(groups, history=config.rollout.context == "history")
    seed = derive_seed(config.run.seed, step, "minibatches")
    return pack(
        trained_turns(groups), choose_minibatches(units, config.algorithm.minibatch_count(len(units)), seed), layout
    )


def set_aside(
    idle: Collection[int], turns: Sequence[Turn], minibatches: list[Minibatch], layout: Layout
) -> tuple[list[Minibatch], list[Minibatch]]:
    """Return the minibatches without their idle turns, and those turns' own packs, which need only a forward pass.

    The two then each hold what prefixes they share, so nothing is set aside unless that pays.
    """
    if not idle:
        return minibatches, []
    active = pack(turns, [one.members for one in minibatches], layout, only=set(range(len(turns))) - set(idle))
    aside = pack(turns, [sorted(idle)], layout)
    saved = sum(one.distinct_tokens for one in minibatches) - sum(one.distinct_tokens for one in active)
    return (active, aside) if TRAINING_COST * saved > aside[0].distinct_tokens else (minibatches, [])


def choose_minibatches(unit_sizes: Sequence[int], count: int, seed: int) -> list[list[int]]:
    """Deal units, each a run of consecutive turns, into at most `count` lists of turn numbers."""
    units = [range(stop - size, stop) for size, stop in zip(unit_sizes, accumulate(unit_sizes), strict=True) if size]
    random.Random(seed).shuffle(units)
    return [[turn for unit in units[first::count] for turn in unit] for first in range(min(count, len(units)))]


def pack(
    turns: Sequence[Turn], minibatches: Sequence[Sequence[int]], layout: Layout, *, only: Collection[int] | None = None
) -> list[Minibatch]:
    """With `only`, the other turns go through no pass, and stay in the counts."""
    wanted = frozenset(range(len(turns)) if only is None else only)
    starts = list(accumulate((len(turn.reply) for turn in turns), initial=0))
    packed = []
    for members in minibatches:
        # Sorting puts turns with a common prefix side by side, which is the depth-first order of their tree.
        inputs = sorted((turns[number].prompt + turns[number].reply[:-1], number) for number in wanted & {*members})
        overlaps = _overlaps([tokens for tokens, _ in inputs], branches=layout.branches)
        done = list(accumulate(len(tokens) - shared for (tokens, _), shared in zip(inputs, overlaps, strict=True)))
        # A turn goes wherever the last turn that extends it goes, so a growing chat is never cut and passed over twice.
        leaves = list(range(len(inputs)))
        for index in reversed(leaves[:-1]):
            if overlaps[index + 1] == len(inputs[index][0]):
                leaves[index] = leaves[index + 1]
        forests = [_Forest()]
        for (tokens, number), shared, leaf in zip(inputs, overlaps, leaves, strict=True):
            if (done[leaf] - 1) * layout.replicas // done[-1] != layout.replica:  # each takes an equal run of the work
                continue
            length = len(inputs[leaf][0])  # if that is over the budget, it needs a pack of its own length anyway
            if forests[-1].size and forests[-1].size + length - shared > max(layout.pack_tokens, length):
                forests.append(_Forest())
            forests[-1].add(tokens, shared, turns[number].reply, starts[number])
        packed.append(
            Minibatch(
                batches=tuple(forest.batch() for forest in forests),
                members=tuple(members),
                num_tokens=sum(len(turns[number].reply) for number in members),
                num_turns=len(members),
                distinct_tokens=done[-1] if done else 0,
            )
        )
    return packed


def _overlaps(inputs: list[tuple[int, ...]], *, branches: bool) -> list[int]:
    """How many tokens of each input the one before it already holds."""
    shared, previous = [], np.empty(0, dtype=np.int64)
    for tokens in inputs:
        current = np.array(tokens)
        differences = np.flatnonzero(current[: len(previous)] != previous[: len(current)])
        shared.append(int(differences[0]) * branches if len(differences) else len(previous))
        previous = current
    return shared


class _Forest:
    def __init__(self) -> None:
        self._columns: dict[str, list[int]] = {field.name: [] for field in fields(MicroBatch)} | {"cu_seqlens": [0]}
        self._path: list[int] = []

    @property
    def size(self) -> int:
        return len(self._columns["tokens"])

    def add(self, tokens: Sequence[int], shared: int, reply: Sequence[int], place: int) -> None:
        """Add a turn whose first `shared` tokens are those of the turn before, if this forest has that turn."""
        columns, shared = self._columns, min(shared, len(self._path))
        self._close(shared)
        self._path += range(self.size, self.size + len(tokens) - shared)
        columns["tokens"] += tokens[shared:]
        columns["positions"] += range(shared, len(tokens))
        columns["ends"] += [0] * (len(tokens) - shared)
        columns["predictors"] += self._path[len(tokens) - len(reply) :]
        columns["labels"] += reply
        columns["places"] += range(place, place + len(reply))
        columns["cu_seqlens"].append(len(columns["labels"]))

    def batch(self) -> MicroBatch:
        if not self.size:  # a rank with no work still runs a pass, so that it joins every collective
            self.add([0], 0, [], 0)
        self._close(0)
        return MicroBatch(**{name: torch.tensor(values, dtype=torch.int64) for name, values in self._columns.items()})

    def _close(self, depth: int) -> None:
        """End the subtrees of the current path from this depth down."""
        for token in self._path[depth:]:
            self._columns["ends"][token] = self.size
        del self._path[depth:]
