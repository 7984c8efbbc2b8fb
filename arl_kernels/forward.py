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
    has_columns = len(head.weight) > 0  # a shard may be all padding, and still joins the collectives
    target = _target_logits(head, chunk)
    if group is not None:
        dist.all_reduce(target, group=group)

    # The first sweep measures each logit from the label's, so it needs no running maximum.
    banned = target < BANNED
    first_ref = target.masked_fill(banned, 0)
    if has_columns:
        swept = backend.sweep(head, chunk, first_ref, workspace)
    else:
        swept = target.new_zeros(3, len(target))
        swept[0] = ABSENT
    top = swept[0].contiguous()
    sums = swept[1:].contiguous()
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group=group)

    # The overflow guard: these rows run again, measured from their largest logit.
    overflows = (top > GUARD) | banned
    largest = torch.maximum(first_ref + top, target)
    ref = torch.where(overflows, largest, target)
    if has_columns:
        swept_again = backend.sweep_again(head, chunk, ref, workspace, overflows)
        sums = torch.where(overflows, swept_again[1:], sums)
    if group is not None:
        dist.all_reduce(sums, group=group)

    # The sweeps left the label's column out. Its e is exactly 1 unless the guard moved the reference.
    rest, moment = sums
    label_d = target - ref
    label_e = label_d.exp()
    total = rest + label_e
    log_total = torch.where(overflows, total.log(), rest.log1p())
    entropy = log_total - (moment + label_d.clamp(min=ABSENT) * label_e) / total
    if has_columns and workspace is not None:
        put_labels(workspace, chunk.labels, -rest)
    return RowStats(
        logprob=label_d - log_total, entropy=entropy, target=target, ref=ref, rest=rest, log_total=log_total
    )


def refill(backend: Backend, head: Head, chunk: Chunk, stats: RowStats, workspace: Tensor) -> None:
    """Rebuild the workspace that `score` would have left."""
    if len(head.weight) == 0:
        return
    ref = stats.ref.clone()  # aligned, so that Triton reuses its kernel
    backend.sweep(head, chunk, ref, workspace)
    put_labels(workspace, chunk.labels, -stats.rest)


def _target_logits(head: Head, chunk: Chunk) -> Tensor:
    """Each label's final logit, or 0 where another shard owns the label."""
    if len(head.weight) == 0:
        return torch.zeros_like(chunk.inv_temperature)
    columns = chunk.labels.clamp(0, len(head.weight) - 1)
    logits = steady_sum(head.weight[columns].float().mul_(chunk.hidden), 1)
    if head.bias is not None:
        logits += head.bias[columns]
    logits *= head.logit_scale
    if head.softcap is not None:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    in_shard = columns == chunk.labels
    return torch.where(in_shard, logits * chunk.inv_temperature, 0)
