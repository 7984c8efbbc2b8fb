"""One chunk's log-probs and entropies. docs/kernels.md derives the formulas."""

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels.backends import Backend
from arl_kernels.backends.plain import ABSENT, put_labels, steady_sum
from arl_kernels.records import Chunk, Head, RowStats

# How far a logit may stand above its row's reference. exp overflows at 88, but 1 / total must also fit in bf16.
GUARD = 40.0
# A label this low, as under a bias that bans it, would round the other logits away if it were their reference.
BANNED = -1e5


def score(
    backend: Backend, head: Head, chunk: Chunk, workspace: Tensor | None, group: dist.ProcessGroup | None
) -> RowStats:
    """Return each row's statistics, and fill the workspace for the backward pass."""
    target = _target_logits(head, chunk)
    if group is not None:
        dist.all_reduce(target, group=group)

    banned = target < BANNED
    first_ref = target.masked_fill(banned, 0)
    has_columns = len(head.weight) > 0
    sums = target.new_zeros(3, len(target))
    sums[0] = ABSENT
    if has_columns:
        sums = backend.sweep(head, chunk, first_ref, workspace)
    top, sums = sums[0].contiguous(), sums[1:].contiguous()
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group=group)

    overflows = (top > GUARD) | banned
    ref = torch.where(overflows, torch.maximum(first_ref + top, target), target)
    if has_columns:
        sums = torch.where(overflows, backend.sweep_again(head, chunk, ref, workspace, overflows)[1:], sums)
    if group is not None:
        dist.all_reduce(sums, group=group)

    rest, moment = sums
    lead = target - ref
    own = lead.exp()
    log_total = torch.where(overflows, (rest + own).log(), rest.log1p())
    entropy = log_total - (moment + lead.clamp(min=ABSENT) * own) / (rest + own)
    if has_columns and workspace is not None:
        put_labels(workspace, chunk.labels, -rest)
    return RowStats(lead - log_total, entropy, target, ref, rest, log_total)


def refill(backend: Backend, head: Head, chunk: Chunk, stats: RowStats, workspace: Tensor) -> None:
    """Rebuild the workspace that `score` would have left."""
    if len(head.weight):
        backend.sweep(head, chunk, stats.ref.clone(), workspace)  # aligned, so that Triton reuses its kernel
        put_labels(workspace, chunk.labels, -stats.rest)


def _target_logits(head: Head, chunk: Chunk) -> Tensor:
    """Each label's final logit, or 0 where another shard owns the label."""
    if not len(head.weight):
        return torch.zeros_like(chunk.inv_temperature)
    columns = chunk.labels.clamp(0, len(head.weight) - 1)
    logits = steady_sum(head.weight[columns].float().mul_(chunk.hidden), 1)
    if head.bias is not None:
        logits += head.bias[columns]
    logits *= head.logit_scale
    if head.softcap is not None:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    return torch.where(columns == chunk.labels, logits * chunk.inv_temperature, 0)
