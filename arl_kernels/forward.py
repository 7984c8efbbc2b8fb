"""One chunk's log-probs and entropies. docs/kernels.md derives the formulas."""

import torch.distributed as dist
from torch import Tensor

from arl_kernels.backends import Backend
from arl_kernels.backends.plain_rows import ABSENT, put_labels
from arl_kernels.records import Chunk, Head, RowStats


def score(
    backend: Backend,
    head: Head,
    chunk: Chunk,
    workspace: Tensor | None,
    group: dist.ProcessGroup | None,
    into: RowStats,
) -> None:
    """Write each row's statistics, and fill the workspace for the backward pass."""
    if group is not None:
        dist.all_reduce(chunk.label_logits, group=group)

    # The first sweep measures each logit from the label's, so it needs no running maximum.
    first_ref, _target = chunk.label_logits
    if len(head.weight) > 0:
        partials = backend.sweep(head, chunk, first_ref, workspace)
    else:  # a shard may be all padding, and still joins the collectives
        workspace = None
        partials = first_ref.new_zeros(1, 3, len(first_ref))
        partials[:, 0] = ABSENT

    top = backend.merge(partials)[0]
    if group is not None:
        dist.all_reduce(top, dist.ReduceOp.MAX, group=group)
    ref = backend.guard(head, chunk, top, workspace, partials)

    if group is not None:
        merged = backend.merge(partials)
        dist.all_reduce(merged[1:], group=group)
        partials = merged[None]
    backend.finish_rows(chunk, ref, partials, workspace, into)


def refill(backend: Backend, head: Head, chunk: Chunk, stats: RowStats, workspace: Tensor) -> None:
    """Rebuild the workspace that `score` would have left."""
    if len(head.weight) == 0:
        return
    ref = stats.ref.clone()  # aligned, so that Triton reuses its kernel
    backend.sweep(head, chunk, ref, workspace)
    put_labels(workspace, chunk.labels, -stats.rest)
