"""The torch backend, which runs on any device. The others replace its methods with kernels.

The letters are those of docs/kernels.md: z is a final logit, d = z - ref, and e = exp(d).
"""

import torch
from torch import Tensor

from arl_kernels.backends import plain_rows
from arl_kernels.backends.objectives import segment_loss
from arl_kernels.backends.plain_rows import ABSENT, merge_partials, put_labels
from arl_kernels.gradients import SCRATCH_SHARE, Gradients
from arl_kernels.records import (
    Chunk,
    Head,
    RowGradients,
    RowPass,
    RowStats,
    SegmentLoss,
    Source,
    Terms,
    Tokens,
    Upstream,
    workspace_dtype_for,
)
from arl_kernels.sizes import ceil_div, round_up

FLOOR = -60.0  # smaller terms become 0, before they turn subnormal in a GEMM
TINY = 1e-37  # stands for an e of 0, whose log would be infinite
BLOCK_COLUMNS = 1024
GPU_BLOCK_MULTIPLE = 256  # of a block's columns
HIDDEN_COPY_BYTES = 20  # for each entry of a hidden row: its copies and its gradient


def cpu_has_bf16() -> bool:
    """Without these instructions, torch's bf16 GEMMs are many times slower than its float32 ones."""
    return torch.cpu._is_avx512_bf16_supported()


class Backend:
    """The steps that a backend can speed up. forward.py and schedule.py put them together."""

    def __str__(self) -> str:
        return "the slower torch kernels"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate a large buffer."""
        return torch.empty(shape, dtype=dtype, device=device)

    def new_workspace(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.empty((size,), dtype, device)

    def new_gradient(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """For the weight, or a part of it."""
        return self.empty(shape, dtype, device)

    def rows_within(self, budget: int, weight: Tensor, *, kept: bool) -> int:
        """How many rows' working memory fits in this many bytes."""
        vocab, width = weight.shape
        exponential_bytes = vocab * workspace_dtype_for(weight.dtype).itemsize
        return budget // (exponential_bytes + exponential_bytes // SCRATCH_SHARE + HIDDEN_COPY_BYTES * width)

    def workspace_shape(self, head: Head, rows: int) -> tuple[int, int, int]:
        """Return the workspace's lines, the cells in use on each, and the pitch between them."""
        return rows, len(head.weight), len(head.weight)

    def workspace_view(self, head: Head, rows: int, storage: Tensor) -> Tensor:
        """View flat storage as [rows, V], with the strides that `sweep` writes."""
        lines, used, pitch = self.workspace_shape(head, rows)
        return storage.as_strided((lines, used), (pitch, 1))

    def gather(self, head: Head, source: Source, rows: Tensor) -> Chunk:
        """Copy these rows together, and compute their labels' logits."""
        return plain_rows.gather(head, source, rows)

    def sweep(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None) -> Tensor:
        """Run the forward GEMM, and return [tiles, 3, C]: the maximum of d, and the sums of e and of e d.

        The label's column is left out. The workspace, if given, receives e = exp(d).
        """
        hidden = chunk.hidden.float()
        partials = []
        for start in range(0, len(head.weight), BLOCK_COLUMNS):
            columns = slice(start, start + BLOCK_COLUMNS)
            d = hidden @ head.weight[columns].float().T
            if head.bias is not None:
                d += head.bias[columns]
            d *= head.logit_scale
            if head.softcap is not None:
                d.div_(head.softcap).tanh_().mul_(head.softcap)
            d.mul_(chunk.inv_temperature[:, None]).sub_(ref[:, None]).clamp_(min=ABSENT)
            put_labels(d, chunk.labels - start, torch.full_like(ref, ABSENT))
            e = d.exp().masked_fill_(d < FLOOR, 0)
            top = d.amax(1)
            moment = d.mul_(e).sum(1)
            partials.append(torch.stack([top, e.sum(1), moment]))
            if workspace is not None:
                workspace[:, columns] = e
        return torch.stack(partials)

    def merge(self, partials: Tensor) -> Tensor:
        """Reduce the statistics of column tiles, [tiles, 3, C], to [3, C]."""
        return merge_partials(partials)

    def guard(self, head: Head, chunk: Chunk, top: Tensor, workspace: Tensor | None, partials: Tensor) -> Tensor:
        """Return each row's final reference. Where the overflow guard moves one, sweep again into `partials`."""
        ref, moved = plain_rows.guarded_references(chunk, top)
        if len(head.weight) > 0 and moved.any():
            partials.copy_(self.sweep(head, chunk, ref, workspace))
        return ref

    def finish_rows(
        self, chunk: Chunk, ref: Tensor, partials: Tensor, workspace: Tensor | None, into: RowStats
    ) -> None:
        """Write each row's statistics, and complete the workspace with the label's cell."""
        stats = plain_rows.row_stats(chunk, ref, merge_partials(partials))
        for place, values in zip(into, stats, strict=True):
            place.copy_(values)
        if workspace is not None:
            put_labels(workspace, chunk.labels, -stats.rest)

    def gemm_dtype(self, head: Head) -> torch.dtype:
        """For the backward GEMMs: the workspace's own dtype where the hardware multiplies it fast, or float32."""
        if head.weight.is_cuda:
            return head.workspace_dtype
        if head.weight.is_cpu and head.weight.dtype == torch.bfloat16 and cpu_has_bf16():
            return head.workspace_dtype
        return torch.float32

    def plan_gradients(self, head: Head, chunk: Chunk, stats: RowStats, upstream: Upstream) -> RowGradients:
        return plain_rows.plan_gradients(head, chunk, stats, upstream, self.gemm_dtype(head))

    def backward_gemms(
        self, head: Head, chunk: Chunk, workspace: Tensor, plan: RowGradients, into: Gradients, *, kept: bool
    ) -> Tensor | None:
        """Add the chunk's weight and bias gradients to `into`. Unless `kept`, the workspace may be overwritten.

        Returns this shard's float32 hidden gradient, not yet multiplied by `plan.scale`.
        """
        dtype = plan.scaled_hidden.dtype
        vocab = len(head.weight)
        grad_hidden = None
        if into.hidden is not None:
            allocate = torch.empty_like if vocab else torch.zeros_like
            grad_hidden = allocate(chunk.hidden, dtype=torch.float32)
        width = max(1, self.backward_columns(head, plan, into, kept=kept))
        for start in range(0, vocab, width):
            columns = slice(start, min(start + width, vocab))
            block = workspace[:, columns]
            if plan.row_pass is not None:
                block = self.row_pass(block, chunk.labels, start, plan.row_pass, kept=kept)
            block = block.to(dtype)
            if grad_hidden is not None:
                multiply_into(grad_hidden, block, head.weight[columns].to(dtype), add=start > 0)
            for span, part in into.weight_rows(columns):
                multiply_into(part, block[:, span].T, plan.scaled_hidden, add=into.started)
            if into.bias is not None:
                multiply_into(into.bias[columns, None], block.T, plan.scale[:, None].to(dtype), add=True)
            del block  # or two would be live at once
        return grad_hidden

    def backward_columns(self, head: Head, plan: RowGradients, into: Gradients, *, kept: bool) -> int:
        """How many columns the backward GEMMs take at a time."""
        if not head.weight.is_cuda:
            return BLOCK_COLUMNS  # the second GEMM finds the block in cache
        vocab = len(head.weight)
        if plan.row_pass is None and plan.scaled_hidden.dtype == head.weight.dtype:
            return vocab
        return round_up(ceil_div(vocab, SCRATCH_SHARE), GPU_BLOCK_MULTIPLE)

    def row_pass(self, block: Tensor, labels: Tensor, first_column: int, rows: RowPass, *, kept: bool) -> Tensor:
        """Return the logits' gradients for a block of the workspace. It works in place on one float32 copy."""
        log = block.to(torch.float32, copy=True).clamp_(min=TINY).log_()
        if rows.inv_cap is None:
            grads = log.mul_(rows.slope[:, None]).add_(rows.constant[:, None])
        else:
            grads = torch.addcmul(rows.constant[:, None], log, rows.slope[:, None])
            tanh = log.add_(rows.ref[:, None]).mul_(rows.inv_cap[:, None])
            cap_slope = tanh.square_().neg_().add_(1).clamp_(min=0)  # 1 - tanh²
            grads *= cap_slope
        grads.mul_(block)
        put_labels(grads, labels - first_column, rows.label_grad)
        return grads

    def store_rows(self, values: Tensor, scale: Tensor, rows: Tensor, into: Tensor) -> None:
        """Set `into[rows]` to the float32 values, which are used up, times each row's scale."""
        into[rows] = values.mul_(scale[:, None]).to(into.dtype)

    def rescale(self, grad: Tensor, factor: Tensor) -> Tensor:
        """Multiply a contiguous gradient in place by one float32 number, which is usually 1."""
        if grad.is_cpu:
            return grad if factor == 1 else grad.mul_(factor.item())
        return grad.mul_(factor.reshape(1))  # with no dimension, CUDA would round it to the gradient's dtype

    def segment_loss(self, tokens: Tokens, bounds: Tensor, terms: Terms, scale: float) -> SegmentLoss:
        """Evaluate the loss and its gradients. `bounds` is int64 from 0 to A, and `scale` is 1 / the denominator."""
        return segment_loss(tokens, bounds, terms, scale)


def multiply_into(total: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """Add a product to a total, or with `add` false, replace the total."""
    beta = 1 if add else 0
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif left.is_cuda:
        torch.addmm(total, left, right, beta=beta, out_dtype=torch.float32, out=total)
    elif left.dtype == torch.float16:  # whose product could overflow
        total.addmm_(left.float(), right.float(), beta=beta)
    elif add:  # torch has no CPU kernel from bf16 to float32
        total += left @ right
    else:
        total.copy_(left @ right)
