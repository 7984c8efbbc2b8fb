"""The steps around the GEMMs, as one launch each. backends/plain_rows.py has the same steps in torch operations.

A stream hands over slices that start anywhere, so no kernel is compiled for the alignment of a per-row argument.
Sums are in float64, where their order does not show, so a row has the same bits in a chunk of any size.
"""

import triton
import triton.language as tl

from arl_kernels.backends import plain_rows

ABSENT = tl.constexpr(plain_rows.ABSENT)
GUARD = tl.constexpr(plain_rows.GUARD)
BANNED = tl.constexpr(plain_rows.BANNED)


@triton.jit(
    do_not_specialize=["first_id", "vocab"], do_not_specialize_on_alignment=["labels", "inv_temperature", "rows"]
)
def gather_rows(
    hidden: tl.tensor,  # this and the next two are the whole call's
    labels: tl.tensor,
    inv_temperature: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    chunk_hidden: tl.tensor,
    chunk_labels: tl.tensor,
    chunk_inv_temperature: tl.tensor,
    label_logits: tl.tensor,  # [2, programs]
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    first_id: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,  # or None
    BLOCK: tl.constexpr,
) -> None:
    """Copy one row into the chunk, and compute its label's logit on the way."""
    place = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + place)
    label = tl.load(labels + row) - first_id
    in_shard = (label >= 0) & (label < vocab)
    products = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(hidden + row * row_stride + at.to(tl.int64) * column_stride, at < width, 0.0)
        tl.store(chunk_hidden + place * width + at, x, at < width)
        w = tl.load(weight + label * width + at, (at < width) & in_shard, 0.0)
        products += (x.to(tl.float32) * w.to(tl.float32)).to(tl.float64)

    logit = tl.sum(products, 0)
    if bias is not None:
        logit += tl.load(bias + label, in_shard, 0.0)
    logit *= logit_scale
    if softcap is not None:
        logit = softcap - 2.0 * softcap / (tl.exp(2.0 * logit / softcap) + 1.0)
    gain = tl.load(inv_temperature + row)
    target = tl.where(in_shard, (logit * gain).to(tl.float32), 0.0)
    tl.store(chunk_labels + place, label.to(tl.int32))
    tl.store(chunk_inv_temperature + place, gain)
    tl.store(label_logits + place, tl.where(target < BANNED, 0.0, target))
    tl.store(label_logits + tl.num_programs(0) + place, target)


@triton.jit
def _merged(
    partials: tl.tensor, rows: tl.tensor, tiles: tl.tensor, num_rows: tl.tensor, ROWS: tl.constexpr, TILES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Reduce these rows of [tiles, 3, num_rows] to their maximum and their two sums."""
    tops = tl.full((TILES, ROWS), ABSENT, tl.float32)
    rests = tl.zeros((TILES, ROWS), tl.float64)
    moments = rests
    for start in range(0, tiles, TILES):
        tile = start + tl.arange(0, TILES)[:, None]
        inside = (tile < tiles) & (rows[None, :] < num_rows)
        cells = partials + tile.to(tl.int64) * 3 * num_rows + rows[None, :]
        tops = tl.maximum(tops, tl.load(cells, inside, ABSENT))
        rests += tl.load(cells + num_rows, inside, 0.0)
        moments += tl.load(cells + 2 * num_rows, inside, 0.0)
    return tl.max(tops, 0), tl.sum(rests, 0), tl.sum(moments, 0)


@triton.jit(do_not_specialize=["tiles", "num_rows"])
def merge_tiles(
    partials: tl.tensor,  # [tiles, 3, num_rows]
    merged: tl.tensor,  # [3, num_rows]
    tiles: tl.tensor,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    top, rest, moment = _merged(partials, rows, tiles, num_rows, ROWS, TILES)
    live = rows < num_rows
    tl.store(merged + rows, top, live)
    tl.store(merged + num_rows + rows, rest.to(tl.float32), live)
    tl.store(merged + 2 * num_rows + rows, moment.to(tl.float32), live)


@triton.jit(do_not_specialize=["num_rows"])
def guard_rows(
    label_logits: tl.tensor,
    top: tl.tensor,
    ref: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program writes each row's reference, and lists the blocks in which the overflow guard has moved one."""
    count = 0
    for block in range(tl.cdiv(num_rows, ROWS)):
        rows = block * ROWS + tl.arange(0, ROWS)
        live = rows < num_rows
        first_ref = tl.load(label_logits + rows, live, 0.0)
        target = tl.load(label_logits + num_rows + rows, live, 0.0)
        above = tl.load(top + rows, live, 0.0)
        moved = (above > GUARD) | (target < BANNED)
        tl.store(ref + rows, tl.where(moved, tl.maximum(first_ref + above, target), target), live)
        is_listed = tl.max(moved.to(tl.int32), 0)
        tl.store(blocks + count, block, is_listed > 0)
        count += is_listed
    tl.store(num_blocks, count)


@triton.jit(do_not_specialize=["tiles", "num_rows", "vocab", "pitch"], do_not_specialize_on_alignment=range(6))
def finish_rows(
    logprobs: tl.tensor,  # these six are the RowStats to write
    entropies: tl.tensor,
    targets: tl.tensor,
    refs: tl.tensor,
    rests: tl.tensor,
    log_totals: tl.tensor,
    partials: tl.tensor,  # [tiles, 3, num_rows]
    label_logits: tl.tensor,
    chunk_refs: tl.tensor,
    labels: tl.tensor,
    workspace: tl.tensor,  # or None
    tiles: tl.tensor,
    num_rows: tl.tensor,
    vocab: tl.tensor,
    pitch: tl.tensor,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    _top, rest, moment = _merged(partials, rows, tiles, num_rows, ROWS, TILES)
    target = tl.load(label_logits + num_rows + rows, live, 0.0)
    ref = tl.load(chunk_refs + rows, live, 0.0)

    label_d = target.to(tl.float64) - ref
    label_e = tl.exp(label_d)
    total = rest + label_e
    is_certain = (label_d == 0) & (rest < 1e-8)  # log(1 + rest) is then rest, which the sum would round away
    log_total = tl.where(is_certain, rest, tl.log(total))
    entropy = log_total - (moment + tl.where(label_d < ABSENT, 0.0, label_d * label_e)) / total
    tl.store(logprobs + rows, (label_d - log_total).to(tl.float32), live)
    tl.store(entropies + rows, entropy.to(tl.float32), live)
    tl.store(targets + rows, target, live)
    tl.store(refs + rows, ref, live)
    tl.store(rests + rows, rest.to(tl.float32), live)
    tl.store(log_totals + rows, log_total.to(tl.float32), live)
    if workspace is not None:
        label = tl.load(labels + rows, live, -1)
        cell = (-rest.to(tl.float32)).to(workspace.dtype.element_ty)
        tl.store(workspace + rows.to(tl.int64) * pitch + label, cell, (label >= 0) & (label < vocab))


@triton.jit(do_not_specialize_on_alignment=range(14))
def plan_gradients(
    logprobs: tl.tensor,
    entropies: tl.tensor,
    targets: tl.tensor,
    rests: tl.tensor,
    log_totals: tl.tensor,
    grad_logprobs: tl.tensor,
    grad_entropies: tl.tensor,  # or None
    loss_scale: tl.tensor,  # or None
    scales: tl.tensor,
    bounds: tl.tensor,
    constants: tl.tensor,  # this and the next three are written only where a row pass follows
    slopes: tl.tensor,
    label_grads: tl.tensor,
    inv_caps: tl.tensor,
    inv_temperature: tl.tensor,
    hidden: tl.tensor,
    scaled_hidden: tl.tensor,
    width: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,  # or None
    BLOCK: tl.constexpr,
) -> None:
    """Write one row's part of records.RowGradients."""
    row = tl.program_id(0).to(tl.int64)
    gain = tl.load(inv_temperature + row)
    scale = gain * logit_scale
    if loss_scale is not None:
        scale *= tl.load(loss_scale)
    grad_logprob = tl.load(grad_logprobs + row)
    log_total = tl.load(log_totals + row)
    inv_total = tl.exp(-log_total.to(tl.float64)).to(tl.float32)
    rest = tl.load(rests + row)
    if grad_entropies is None and softcap is None:
        scale *= -grad_logprob * inv_total
        bound = rest
    else:
        grad_entropy = 0.0 if grad_entropies is None else tl.load(grad_entropies + row)
        logprob = tl.load(logprobs + row)
        entropy = tl.load(entropies + row)
        others = rest * inv_total  # their probability
        # p |log p + H| is at most 2 H, and `others` also covers the rounding of log p.
        bound = tl.abs(grad_logprob) * others + tl.abs(grad_entropy) * (2.0 * tl.abs(entropy) + others)
        label_grad = grad_logprob * others
        label_grad -= grad_entropy * tl.exp(logprob) * (tl.maximum(logprob, ABSENT) + entropy)
        if softcap is not None:
            inv_cap = 1.0 / (gain * softcap)
            tanh = tl.load(targets + row) * inv_cap
            label_grad *= 1.0 - tanh * tanh
            tl.store(inv_caps + row, inv_cap)
        tl.store(constants + row, -(grad_logprob + grad_entropy * (entropy - log_total)) * inv_total)
        tl.store(slopes + row, -grad_entropy * inv_total)
        tl.store(label_grads + row, label_grad)
    tl.store(scales + row, scale)
    tl.store(bounds + row, bound)
    _copy_scaled(hidden + row * width, scaled_hidden + row * width, scale, width, BLOCK)


@triton.jit
def _copy_scaled(source: tl.tensor, out: tl.tensor, scale: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(source + at, at < width, 0.0).to(tl.float32) * scale
        tl.store(out + at, values.to(out.dtype.element_ty), at < width)


@triton.jit(do_not_specialize_on_alignment=["scales", "rows"])
def store_rows(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Write one row of values, times its scale, to its place in `out`."""
    place = tl.program_id(0).to(tl.int64)
    _copy_scaled(values + place * width, out + tl.load(rows + place) * width, tl.load(scales + place), width, BLOCK)


@triton.jit(do_not_specialize_on_alignment=["factor"])
def rescale(grad: tl.tensor, factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Multiply in place. A factor of 1 touches no memory, and the host never has to read it."""
    scale = tl.load(factor)
    if scale != 1.0:
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(grad + at, at < size, 0.0).to(tl.float32) * scale
            tl.store(grad + at, values.to(grad.dtype.element_ty), at < size)
