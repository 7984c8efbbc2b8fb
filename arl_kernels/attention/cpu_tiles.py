"""Cuts a forest into the tiles that the CPU backend computes, each with one flash-attention call.

In depth-first order, the queries that see a run of tokens are that run and what follows it, up to the end of its
subtree. So a tile is two slices, and nothing is gathered.
"""

from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from arl_kernels.attention.plan import TreePlan

# A tile's overheads, counted in query-key pairs.
CALL_PAIRS = 2048  # for the call
ROW_PAIRS = 16  # for each query

MASKED_KEYS = 256  # the most keys under one mask
LONGEST_TILE = 2048  # in queries. Within a call, torch sums the keys' gradients in their own dtype, and bf16 drifts
WINDOW_QUERIES = 64  # a window's edge is followed in steps of this many


class Tile(NamedTuple):
    queries: slice
    masked: bool  # if not, each query sees every key up to itself


class Strip(NamedTuple):
    """A run of keys, and the tiles of the queries that see it. The first tile starts with the run's own tokens."""

    keys: slice
    tiles: list[Tile]


class _Sight(IntEnum):
    """How many of a strip's keys some queries see."""

    NONE = 0
    SOME = 1
    ALL = 2


class _Span(NamedTuple):
    """The keys start:stop, and the queries start:end."""

    start: int
    stop: int
    end: int

    @property
    def cost(self) -> int:
        """In query-key pairs, if every pair is computed."""
        queries = self.end - self.start
        keys = self.stop - self.start
        return queries * (keys + ROW_PAIRS)

    @property
    def causal_cost(self) -> int:
        """The same for a causal call, which skips the pairs above the diagonal."""
        keys = self.stop - self.start
        return self.cost - keys**2 // 2


def strips_of(plan: TreePlan) -> list[Strip]:
    """The last strip comes first, so that each query meets the tile that holds its own token before any other."""
    strips = [strip for span in _merge_small(_nodes(plan)) for strip in _strips(plan, span)]
    return [Strip(keys, list(_shortened(keys, tiles))) for keys, tiles in reversed(strips)]


def _shortened(keys: slice, tiles: list[Tile]) -> Iterator[Tile]:
    """Cut the long tiles, but never among the keys' own tokens."""
    for queries, masked in tiles:
        first_cut = max(queries.start + LONGEST_TILE, keys.stop)
        bounds = [queries.start, *range(first_cut, queries.stop, LONGEST_TILE), queries.stop]
        yield from (Tile(slice(start, stop), masked) for start, stop in pairwise(bounds))


def _nodes(plan: TreePlan) -> list[_Span]:
    """The forest's runs without a branch. The tokens of such a run have one end."""
    later_starts = (np.flatnonzero(np.diff(plan.ends)) + 1).tolist()
    starts = [0, *later_starts]
    stops = [*later_starts, len(plan)]
    node_ends = plan.ends[starts].tolist()
    return [_Span(start, stop, end) for start, stop, end in zip(starts, stops, node_ends, strict=True)]


def _merge_small(nodes: list[_Span]) -> list[_Span]:
    """Let neighbours share a tile, for as long as its masked pairs cost less than another call would."""
    spans = [nodes[0]]
    separate_cost = nodes[0].causal_cost  # of the last span's nodes on their own, calls aside
    for node in nodes[1:]:
        last = spans[-1]
        merged = _Span(last.start, node.stop, max(last.end, node.end))
        is_narrow = merged.stop - merged.start <= MASKED_KEYS
        if is_narrow and merged.cost <= separate_cost + node.causal_cost + CALL_PAIRS:
            spans[-1] = merged
            separate_cost += node.causal_cost
        else:
            spans.append(node)
            separate_cost = node.causal_cost
    return spans


def _strips(plan: TreePlan, span: _Span) -> Iterator[Strip]:
    keys = slice(span.start, span.stop)
    queries = slice(span.start, span.end)
    branches = bool(plan.ends[keys].min() < span.end)
    if plan.window is None or plan.positions[queries].max() - plan.positions[keys].min() < plan.window:
        yield Strip(keys, [Tile(queries, masked=branches)])
        return
    for start in range(span.start, span.stop, MASKED_KEYS):
        narrow = _Span(start, min(start + MASKED_KEYS, span.stop), span.end)
        yield _strip_in_window(plan, narrow, plan.window, branches)


def _strip_in_window(plan: TreePlan, span: _Span, window: int, branches: bool) -> Strip:
    """Leave out the queries that lie past the window, and mask only those on its edge."""
    keys = slice(span.start, span.stop)
    reach = plan.positions[keys] + window  # a key is seen from the positions below this
    steps = np.array([span.start, *range(span.stop, span.end, WINDOW_QUERIES)])
    positions = plan.positions[: span.end]
    sight = np.full(len(steps), _Sight.SOME)
    if not branches:
        sight[np.maximum.reduceat(positions, steps) < reach.min()] = _Sight.ALL
    sight[np.minimum.reduceat(positions, steps) >= reach.max()] = _Sight.NONE

    changes = [0, *(np.flatnonzero(np.diff(sight)) + 1)]
    starts = steps[changes].tolist()
    stops = [*starts[1:], span.end]
    tiles = [
        Tile(slice(start, stop), masked=seen == _Sight.SOME)
        for start, stop, seen in zip(starts, stops, sight[changes].tolist(), strict=True)
        if seen != _Sight.NONE
    ]
    return Strip(keys, tiles)
