"""Context parallelism: each rank of a group holds one run of a pack's tokens.

Attention needs the whole tree, so there the ranks trade their tokens for heads, as in DeepSpeed-Ulysses. A sequence's
importance ratio needs its whole turn, so before the head they trade their rows for turns.
"""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from arl_trainer.learner.head import select_rows
from arl_trainer.learner.packing import MicroBatch


def to_heads(query: Tensor, key: Tensor, value: Tensor, group: ProcessGroup) -> list[Tensor]:
    """From all heads of this rank's tokens, [T / ranks, heads, dim], to its heads of all, [T, heads / ranks, dim]."""
    ranks = group.size()
    copies = ranks // math.gcd(key.shape[1], ranks)
    if copies > 1:  # the queries of one key-value head go to several ranks
        key = key.repeat_interleave(copies, dim=1)
        value = value.repeat_interleave(copies, dim=1)
    by_rank = [states.unflatten(1, (ranks, -1)).transpose(0, 1) for states in (query, key, value)]
    received: Tensor = all_to_all(group, torch.cat(by_rank, dim=2))
    head_counts = [states.shape[2] for states in by_rank]
    return list(received.flatten(0, 1).split(head_counts, dim=1))


def to_tokens(states: Tensor, group: ProcessGroup) -> Tensor:
    """The inverse of `to_heads`."""
    received: Tensor = all_to_all(group, states.unflatten(0, (group.size(), -1)))
    return received.transpose(0, 1).flatten(1, 2)


def to_turns(batch: MicroBatch, hidden: Tensor, group: ProcessGroup) -> tuple[MicroBatch, Tensor]:
    """From this rank's run of the hidden states, to its share of the turns and the rows that predict their tokens."""
    ranks = group.size()
    run_length = len(hidden)
    shares = _shares(batch, ranks)
    needed_rows = [share.predictors.unique() for share in shares]  # sorted, so in the order of the ranks that hold them

    outgoing = [rows[rows // run_length == group.rank()] % run_length for rows in needed_rows]
    own_rows = needed_rows[group.rank()]
    incoming_counts = torch.bincount(own_rows // run_length, minlength=ranks).tolist()
    sent = select_rows(hidden, torch.cat(outgoing))
    received: Tensor = all_to_all(group, sent, incoming_counts, [len(rows) for rows in outgoing])

    share = shares[group.rank()]
    return replace(share, predictors=torch.searchsorted(own_rows, share.predictors)), received


def _shares(batch: MicroBatch, ranks: int) -> list[MicroBatch]:
    """Cut the turns into one run for each rank, with about as many action tokens in each. A run may be empty."""
    offsets = batch.cu_seqlens
    midpoints = (offsets[:-1] + offsets[1:]) // 2
    rank_of_turn = midpoints * ranks // max(len(batch.labels), 1)
    first_turns = torch.searchsorted(rank_of_turn, torch.arange(ranks + 1)).tolist()
    return [_with_turns(batch, first, stop) for first, stop in pairwise(first_turns)]


def _with_turns(batch: MicroBatch, first: int, stop: int) -> MicroBatch:
    offsets = batch.cu_seqlens[first : stop + 1]
    actions = slice(int(offsets[0]), int(offsets[-1]))
    return replace(
        batch,
        predictors=batch.predictors[actions],
        labels=batch.labels[actions],
        places=batch.places[actions],
        cu_seqlens=offsets - offsets[0],
    )
