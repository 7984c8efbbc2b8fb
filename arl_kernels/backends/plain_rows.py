"""The steps around the GEMMs, which work on one number for each row, in torch operations.

gpu/rows.py has the same steps as Triton kernels, and docs/kernels.md derives the formulas.
"""

import torch
from torch import Tensor

from arl_kernels.records import Chunk, Head, RowGradients, RowPass, RowStats, Source, Upstream

ABSENT = -1e30  # stands for a column that is left out; finite, so that e * d is 0 and not NaN
# How far a logit may stand above its row's reference. exp overflows at 88, but 1 / total must also fit in bf16.
GUARD = 40.0
# A label this low, as under a bias that bans it, would round the other logits away if it were their reference.
BANNED = -1e5


def gather(head: Head, source: Source, rows: Tensor) -> Chunk:
    hidden = source.hidden.index_select(0, rows)
    labels = (source.labels[rows] - head.first_id).int()
    inv_temperature = source.inv_temperature[rows]
    target = _target_logits(head, hidden, labels, inv_temperature)
    first_ref = target.masked_fill(target < BANNED, 0)
    label_logits = torch.stack([first_ref, target])
    return Chunk(rows=rows, hidden=hidden, labels=labels, inv_temperature=inv_temperature, label_logits=label_logits)


def _target_logits(head: Head, hidden: Tensor, labels: Tensor, inv_temperature: Tensor) -> Tensor:
    """Each label's final logit, or 0 where another shard owns the label."""
    if len(head.weight) == 0:
        return torch.zeros_like(inv_temperature)
    columns = labels.clamp(0, len(head.weight) - 1)
    logits = _steady_sum(head.weight.index_select(0, columns).float().mul_(hidden), 1)
    if head.bias is not None:
        logits += head.bias[columns]
    logits *= head.logit_scale
    if head.softcap is not None:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    in_shard = columns == labels
    return torch.where(in_shard, logits * inv_temperature, 0)


def guarded_references(chunk: Chunk, top: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's reference, and whether the overflow guard has moved it to the row's largest logit."""
    first_ref, target = chunk.label_logits
    moved = (top > GUARD) | (target < BANNED)
    largest = torch.maximum(first_ref + top, target)
    return torch.where(moved, largest, target), moved


def row_stats(chunk: Chunk, ref: Tensor, merged: Tensor) -> RowStats:
    """The sweeps left the label's column out. Its e is exactly 1 unless the guard moved the reference."""
    _first_ref, target = chunk.label_logits
    _top, rest, moment = merged
    label_d = target - ref
    label_e = label_d.exp()
    total = rest + label_e
    log_total = torch.where(label_d == 0, rest.log1p(), total.log())
    entropy = log_total - (moment + label_d.clamp(min=ABSENT) * label_e) / total
    return RowStats(
        logprob=label_d - log_total, entropy=entropy, target=target, ref=ref, rest=rest, log_total=log_total
    )


def plan_gradients(head: Head, chunk: Chunk, stats: RowStats, upstream: Upstream, dtype: torch.dtype) -> RowGradients:
    scale = chunk.inv_temperature * head.logit_scale
    if upstream.loss_scale is not None:
        scale *= upstream.loss_scale
    row_pass = None
    if upstream.entropy is None and head.softcap is None:
        # The workspace is then the gradient already, up to one factor for each row.
        scale = -scale * upstream.logprobs * (-stats.log_total).exp()
    else:
        row_pass = _plan_row_pass(head, chunk, stats, upstream)
    scaled_hidden = (chunk.hidden * scale[:, None]).to(dtype)
    return RowGradients(scale, scaled_hidden, row_pass)


def _plan_row_pass(head: Head, chunk: Chunk, stats: RowStats, upstream: Upstream) -> RowPass:
    grad_logprobs = upstream.logprobs
    grad_entropy = torch.zeros_like(grad_logprobs) if upstream.entropy is None else upstream.entropy
    inv_total = (-stats.log_total).exp()
    constant = -(grad_logprobs + grad_entropy * (stats.entropy - stats.log_total)) * inv_total
    slope = -grad_entropy * inv_total
    label_grad = grad_logprobs * (stats.rest * inv_total)
    label_grad -= grad_entropy * stats.logprob.exp() * (stats.logprob.clamp(min=ABSENT) + stats.entropy)
    inv_cap = None
    if head.softcap is not None:
        inv_cap = 1 / (chunk.inv_temperature * head.softcap)
        label_grad *= 1 - (stats.target * inv_cap).square()
    return RowPass(constant, slope, label_grad, stats.ref, inv_cap)


def _steady_sum(values: Tensor, dim: int) -> Tensor:
    """A sum that gives a row the same bits in a chunk of any size.

    CUDA chooses the order of a sum by the tensor's shape. In float64 the order no longer shows.
    """
    dtype = torch.float64 if values.is_cuda else None
    return values.sum(dim, dtype=dtype).float()


def merge_partials(partials: Tensor) -> Tensor:
    """Reduce the statistics of column tiles, [tiles, 3, C], to [3, C]."""
    top = partials[:, :1].amax(0)
    sums = _steady_sum(partials[:, 1:], 0)
    return torch.cat([top, sums])


def put_labels(block: Tensor, labels: Tensor, values: Tensor) -> None:
    """Write each row's value into its label's column, where the block has that column. Needs no host sync."""
    rows = torch.arange(len(block), device=block.device)
    columns = labels.clamp(0, block.shape[1] - 1).long()
    in_block = columns == labels
    # Not scatter_, which on a CPU copies a whole bf16 block to float32.
    block[rows, columns] = torch.where(in_block, values.to(block.dtype), block[rows, columns])
