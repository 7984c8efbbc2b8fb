"""The Triton kernels of tree attention: flash attention over the blocks that blocks.py lists.

The backward pass is two kernels, one by queries and one by keys. That costs two more products than a single kernel
would, and in return no two programs add to one place: the gradients are the same bits in every run.

Scores are kept in units of log 2, since the hardware's exponential has that base.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # a running maximum starts finite, since a query may see nothing in its first blocks
PITCH = tl.constexpr(128)  # per-token tables are padded to a multiple of this, which every block size divides


class Strided(NamedTuple):
    """A [T, heads, size] tensor. With TMA, those that a kernel loops over are tensor descriptors instead.

    A program's own block never is: Triton 3.6 would hold it in registers, and spill.
    """

    data: Tensor
    token_stride: int
    head_stride: int


class Forest(NamedTuple):
    """Both are padded with zeros, so no query sees a key past the last token."""

    ends: Tensor
    positions: Tensor | None  # None without a window


class Lists(NamedTuple):
    """As in blocks.BlockLists."""

    programs: Tensor
    masked: Tensor
    runs: Tensor


@triton.jit
def _load(
    source: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    length: tl.tensor,  # or None, if the block is known to lie within the tensor
    TOKENS: tl.constexpr,
    SIZE: tl.constexpr,
    TMA: tl.constexpr = False,
) -> tl.tensor:
    """One head of a block of tokens, with zeros past the last token, and from SIZE up to a power of two."""
    WIDTH: tl.constexpr = triton.next_power_of_2(SIZE)
    if TMA:
        block = source.load([first, head, 0]).reshape(TOKENS, WIDTH)
    else:
        rows = tl.arange(0, TOKENS)[:, None]
        columns = tl.arange(0, WIDTH)[None, :]
        corner = source.data + head.to(tl.int64) * source.head_stride + tl.cast(first, tl.int64) * source.token_stride
        inside = tl.full((TOKENS, WIDTH), True, tl.int1)
        if length is not None:
            inside &= rows < length - first
        if SIZE < WIDTH:
            inside &= columns < SIZE
        block = tl.load(corner + (rows * source.token_stride + columns), inside, 0.0)
    return block


@triton.jit
def _store(
    target: tl.tensor,  # [length, heads, SIZE], contiguous
    block: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    rows = tl.arange(0, block.shape[0])[:, None]
    columns = tl.arange(0, block.shape[1])[None, :]
    corner = target + (first.to(tl.int64) * heads + head) * SIZE
    inside = (rows < length - first) & (columns < SIZE)
    tl.store(corner + (rows * heads * SIZE + columns), block.to(target.dtype.element_ty), inside)


@triton.jit
def _row_of(table: tl.tensor, head: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A head's row in a table of [heads, padded length]."""
    return table + head.to(tl.int64) * tl.cdiv(length, PITCH) * PITCH


@triton.jit
def _program(lists: tl.tensor, number: tl.tensor) -> tl.tensor:
    """A program's first token, its range in `lists.masked`, and its range in `lists.runs`."""
    row = lists.programs + 5 * number
    first = tl.multiple_of(tl.load(row), 16)
    first_masked = tl.load(row + 1)
    masked_end = tl.load(row + 2)
    tl.assume(first_masked < masked_end)  # the diagonal is always masked. See _run
    return first, first_masked, masked_end, tl.load(row + 3), tl.load(row + 4)


@triton.jit
def _run(lists: tl.tensor, number: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A run's first token, and one past its last."""
    start = tl.multiple_of(tl.load(lists.runs + 2 * number), BLOCK)
    stop = tl.load(lists.runs + 2 * number + 1)
    tl.assume(start < stop)  # for a loop that may be skipped, ptxas makes Hopper's products wait for one another
    return start, stop


@triton.jit
def _visible(forest: tl.tensor, window: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """One of `queries` and `keys` is a column of token numbers, and the other a row."""
    seen = (keys <= queries) & (queries < tl.load(forest.ends + keys))
    if window is not None:
        seen &= tl.load(forest.positions + queries) < tl.load(forest.positions + keys) + window
    return seen


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Three TF32 products are as good as one in float32, and run on the tensor cores. 16-bit inputs ignore that."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit
def _softmax_step(
    scores: tl.tensor, v: tl.tensor, factor: tl.tensor, highest: tl.tensor, total: tl.tensor, out: tl.tensor
) -> tl.tensor:
    """Take a block of keys into each query's running maximum, sum of weights and weighted sum of values."""
    new_highest = tl.maximum(highest, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_highest[:, None])
    shrink = tl.exp2(highest - new_highest)
    return new_highest, total * shrink + tl.sum(weights, 1), _dot(weights, v, out * shrink[:, None])


@triton.jit(do_not_specialize=["length", "window"])
def attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,  # [length, heads, VALUE_SIZE]
    lse: tl.tensor,  # [heads, padded length]
    forest: tl.tensor,
    lists: tl.tensor,
    window: tl.tensor,  # or None
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,  # the query heads that share a key head
    scale: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A program takes one head of a block of queries."""
    head = tl.program_id(0) % heads
    key_head = head // group
    first, first_masked, masked_end, first_run, runs_end = _program(lists, tl.program_id(0) // heads)
    queries = first + tl.arange(0, QUERIES)
    factor = scale * LOG2_E
    q = _load(query, first, head, length, QUERIES, KEY_SIZE)
    highest = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, triton.next_power_of_2(VALUE_SIZE)), tl.float32)

    for entry in range(first_masked, masked_end):
        start = tl.multiple_of(tl.load(lists.masked + entry), KEYS)
        k = _load(key, start, key_head, length, KEYS, KEY_SIZE, TMA)
        seen = _visible(forest, window, queries[:, None], start + tl.arange(0, KEYS)[None, :])
        scores = tl.where(seen, _dot(q, k.T), float("-inf"))
        v = _load(value, start, key_head, length, KEYS, VALUE_SIZE, TMA)
        highest, total, result = _softmax_step(scores, v, factor, highest, total, result)

    for run in range(first_run, runs_end):
        run_start, run_stop = _run(lists, run, KEYS)
        for start in range(run_start, run_stop, KEYS):
            k = _load(key, start, key_head, None, KEYS, KEY_SIZE, TMA)
            scores = _dot(q, k.T)
            v = _load(value, start, key_head, None, KEYS, VALUE_SIZE, TMA)
            highest, total, result = _softmax_step(scores, v, factor, highest, total, result)

    total = tl.where(queries < length, total, 1.0)
    _store(out, result / total[:, None], first, head, heads, length, VALUE_SIZE)
    tl.store(_row_of(lse, head, length) + queries, highest + tl.log2(total))


@triton.jit(do_not_specialize=["length", "window"])
def attention_backward_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    grad_query: tl.tensor,  # [length, heads, KEY_SIZE]
    lse: tl.tensor,
    baselines: tl.tensor,  # like lse. It gets each query's grad . out, the mean gradient of its weights
    forest: tl.tensor,
    lists: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A program takes one head of a block of queries."""
    head = tl.program_id(0) % heads
    key_head = head // group
    first, first_masked, masked_end, first_run, runs_end = _program(lists, tl.program_id(0) // heads)
    queries = first + tl.arange(0, QUERIES)
    factor = scale * LOG2_E
    q = _load(query, first, head, length, QUERIES, KEY_SIZE)
    g = _load(grad, first, head, length, QUERIES, VALUE_SIZE)
    o = _load(out, first, head, length, QUERIES, VALUE_SIZE)
    baseline = tl.sum(g.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(_row_of(baselines, head, length) + queries, baseline)
    log_total = tl.load(_row_of(lse, head, length) + queries)
    result = tl.zeros(q.shape, tl.float32)

    for entry in range(first_masked, masked_end):
        start = tl.multiple_of(tl.load(lists.masked + entry), KEYS)
        k = _load(key, start, key_head, length, KEYS, KEY_SIZE, TMA)
        v = _load(value, start, key_head, length, KEYS, VALUE_SIZE, TMA)
        seen = _visible(forest, window, queries[:, None], start + tl.arange(0, KEYS)[None, :])
        weights = tl.where(seen, tl.exp2(_dot(q, k.T) * factor - log_total[:, None]), 0.0)
        result = _dot(weights * (_dot(g, v.T) - baseline[:, None]), k, result)

    for run in range(first_run, runs_end):
        run_start, run_stop = _run(lists, run, KEYS)
        for start in range(run_start, run_stop, KEYS):
            k = _load(key, start, key_head, None, KEYS, KEY_SIZE, TMA)
            v = _load(value, start, key_head, None, KEYS, VALUE_SIZE, TMA)
            weights = tl.exp2(_dot(q, k.T) * factor - log_total[:, None])
            result = _dot(weights * (_dot(g, v.T) - baseline[:, None]), k, result)

    _store(grad_query, result * scale, first, head, heads, length, KEY_SIZE)


@triton.jit(do_not_specialize=["length", "window", "parts", "part_heads"])
def attention_backward_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    grad_key: tl.tensor,  # [length, parts, KEY_SIZE]
    grad_value: tl.tensor,  # [length, parts, VALUE_SIZE]
    lse: tl.tensor,
    baselines: tl.tensor,  # zero past the last token
    forest: tl.tensor,
    lists: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    part_heads: tl.tensor,  # the query heads in a part, which all share one key head
    group: tl.tensor,
    scale: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A program takes a block of keys, and one part of the query heads. Its scores are [keys, queries]."""
    part = tl.program_id(0) % parts
    first_head = part * part_heads
    first, first_masked, masked_end, first_run, runs_end = _program(lists, tl.program_id(0) // parts)
    keys = first + tl.arange(0, KEYS)
    factor = scale * LOG2_E
    k = _load(key, first, first_head // group, length, KEYS, KEY_SIZE)
    v = _load(value, first, first_head // group, length, KEYS, VALUE_SIZE)
    key_result = tl.zeros(k.shape, tl.float32)
    value_result = tl.zeros(v.shape, tl.float32)

    tl.assume(part_heads > 0)
    for offset in range(part_heads):
        head = first_head + offset
        head_lse = _row_of(lse, head, length)
        head_baselines = _row_of(baselines, head, length)
        for entry in range(first_masked, masked_end):
            start = tl.multiple_of(tl.load(lists.masked + entry), QUERIES)
            queries = start + tl.arange(0, QUERIES)
            q = _load(query, start, head, length, QUERIES, KEY_SIZE, TMA)
            g = _load(grad, start, head, length, QUERIES, VALUE_SIZE, TMA)
            seen = _visible(forest, window, queries[None, :], keys[:, None])
            log_total = tl.load(head_lse + queries, queries < length, 0.0)
            baseline = tl.load(head_baselines + queries)
            weights = tl.where(seen, tl.exp2(_dot(k, q.T) * factor - log_total[None, :]), 0.0)
            value_result = _dot(weights, g, value_result)
            key_result = _dot(weights * (_dot(v, g.T) - baseline[None, :]), q, key_result)

        for run in range(first_run, runs_end):
            run_start, run_stop = _run(lists, run, QUERIES)
            for start in range(run_start, run_stop, QUERIES):
                queries = start + tl.arange(0, QUERIES)
                q = _load(query, start, head, None, QUERIES, KEY_SIZE, TMA)
                g = _load(grad, start, head, None, QUERIES, VALUE_SIZE, TMA)
                weights = tl.exp2(_dot(k, q.T) * factor - tl.load(head_lse + queries)[None, :])
                value_result = _dot(weights, g, value_result)
                grad_scores = weights * (_dot(v, g.T) - tl.load(head_baselines + queries)[None, :])
                key_result = _dot(grad_scores, q, key_result)

    _store(grad_key, key_result * scale, first, part, parts, length, KEY_SIZE)
    _store(grad_value, value_result, first, part, parts, length, VALUE_SIZE)
