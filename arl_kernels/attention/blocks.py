"""Lists the blocks of the score matrix that the Triton kernels compute. They skip all others.

A block is whole when each of its queries sees each of its keys, and then it needs no mask. The search starts from the
entire matrix, and quarters only what is neither whole nor empty. So it never meets the blocks one by one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arl_kernels.attention.plan import Integers, TreePlan
from arl_kernels.sizes import ceil_div

QUARTERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


class BlockLists(NamedTuple):
    """A program takes one block of tokens on one side of the matrix, and loops over blocks on the other side."""

    programs: Integers  # [programs, 5] its first token, its range in `masked` and its range in `runs`; longest first
    masked: Integers  # the first token of each block that needs the mask
    runs: Integers  # [runs, 2] the first token of adjacent whole blocks, and one past their last
    steps: Integers  # [programs] the blocks that each computes


class _Squares(NamedTuple):
    """Squares of whole blocks."""

    corners: Integers  # [N, 2] the first block of queries, and the first block of keys
    sides: Integers  # [N] in blocks


def list_blocks(plan: TreePlan, queries: int, keys: int, *, by_keys: bool) -> BlockLists:
    """For blocks of this many queries and keys. A program takes a block of queries, or with `by_keys` one of keys."""
    masked, whole = _search(plan, queries, keys)
    own_size, other_size = (keys, queries) if by_keys else (queries, keys)
    if by_keys:
        masked = masked[:, ::-1]
        whole = whole._replace(corners=whole.corners[:, ::-1])
    masked = masked[np.lexsort(masked.T[::-1])]
    run_owners, runs = _runs(whole)

    count = ceil_div(len(plan), own_size)
    masked_bounds = np.searchsorted(masked[:, 0], np.arange(count + 1))
    run_bounds = np.searchsorted(run_owners, np.arange(count + 1))
    whole_steps = np.bincount(run_owners, runs[:, 1] - runs[:, 0], minlength=count).astype(np.int64)
    steps = np.diff(masked_bounds) + whole_steps
    columns = np.arange(count) * own_size, masked_bounds[:-1], masked_bounds[1:], run_bounds[:-1], run_bounds[1:]
    order = np.argsort(-steps, kind="stable")  # a long program that started last would leave the card idle
    return BlockLists(np.stack(columns, axis=1)[order], masked[:, 1] * other_size, runs * other_size, steps[order])


def _search(plan: TreePlan, queries: int, keys: int) -> tuple[Integers, _Squares]:
    """Return the blocks that need the mask, as [N, 2] numbers of a block of queries and of keys, and the whole ones."""
    levels = (ceil_div(len(plan), min(queries, keys)) - 1).bit_length()
    cells = np.zeros((1, 2), np.int64)
    corners = []
    sides = []
    for level in range(levels, -1, -1):
        side = 1 << level
        cells = cells[(cells * [side * queries, side * keys] < len(plan)).all(axis=1)]
        some_seen, all_seen = _sight(plan, cells, side * queries, side * keys)
        corners.append(cells[all_seen] * side)
        sides.append(np.full(all_seen.sum(), side))
        cells = cells[some_seen & ~all_seen]
        if level > 0:
            cells = (2 * cells[:, None] + QUARTERS).reshape(-1, 2)
    return cells, _Squares(np.concatenate(corners), np.concatenate(sides))


def _sight(plan: TreePlan, cells: Integers, queries: int, keys: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For cells of this size: whether some query may see some key, and whether each sees each.

    A cell that reaches past the last token is never whole, so the kernels load whole blocks without bounds.
    """
    rows, columns = cells.T
    first_query = rows * queries
    last_query = first_query + queries - 1
    first_key = columns * keys
    last_key = first_key + keys - 1
    earliest_end, latest_end = _extremes(plan.ends, keys, columns)
    some_seen = (first_key <= last_query) & (first_query < latest_end)
    all_seen = (last_key <= first_query) & (last_query < earliest_end)
    if plan.window is not None:
        lowest_query, highest_query = _extremes(plan.positions, queries, rows)
        lowest_key, highest_key = _extremes(plan.positions, keys, columns)
        some_seen &= lowest_query - highest_key < plan.window
        all_seen &= highest_query - lowest_key < plan.window
    return some_seen, all_seen


def _extremes(values: Integers, size: int, wanted: Integers) -> tuple[Integers, Integers]:
    """The least and the greatest value in each wanted block of this size."""
    starts = np.arange(0, len(values), size)
    return np.minimum.reduceat(values, starts)[wanted], np.maximum.reduceat(values, starts)[wanted]


def _runs(whole: _Squares) -> tuple[Integers, Integers]:
    """Cut the squares into rows, and join those that touch. Return each run's row, and its [start, stop) in blocks."""
    widths = np.repeat(whole.sides, whole.sides)
    rows, starts = np.repeat(whole.corners, whole.sides, axis=0).T
    row_in_square = np.arange(len(rows)) - np.repeat(whole.sides.cumsum() - whole.sides, whole.sides)
    rows = rows + row_in_square

    order = np.lexsort((starts, rows))
    rows = rows[order]
    starts = starts[order]
    stops = starts + widths[order]
    opens = np.ones(len(rows), bool)
    opens[1:] = (rows[1:] != rows[:-1]) | (starts[1:] != stops[:-1])
    closes = np.roll(opens, -1)
    return rows[opens], np.stack([starts[opens], stops[closes]], axis=1)
