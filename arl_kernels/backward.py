"""One chunk's gradients: two library GEMMs, straight from the workspace."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arl_kernels.backends import Backend
from arl_kernels.backends.plain import ABSENT, put_labels
from arl_kernels.records import Chunk, Head, RowPass, RowStats


@dataclass(slots=True, kw_only=True, eq=False)
class Gradients:
    """The head's gradients, summed over the chunks so far. One that nobody asked for is None."""

    hidden: Tensor | None  # [N, H]
    weight: Tensor | None  # [V, H] float32, with its padding rows; not set until `started`
    bias: Tensor | None  # [V] float32
    started: bool = False  # whether a chunk has written `weight`; the first overwrites it, which saves zeroing it


def backpropagate(
    backend: Backend,
    head: Head,
    chunk: Chunk,
    stats: RowStats,
    workspace: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    into: Gradients,
) -> Tensor | None:
    """Add the chunk's weight and bias gradients to `into`, and return its float32 hidden gradient on this shard."""
    # The gradient of the products x · w is scale[:, None] * block.
    scale = chunk.inv_temperature * head.logit_scale
    row_pass = None
    if grad_entropy is None and head.softcap is None:
        # The workspace is then the gradient already, up to one factor for each row.
        scale = -scale * grad_logprobs * (-stats.log_total).exp()
    else:
        row_pass, label_grads = _plan_row_pass(head, chunk, stats, grad_logprobs, grad_entropy)

    dtype = _gemm_dtype(head)
    scaled_hidden = (chunk.hidden * scale[:, None]).to(dtype)
    grad_hidden = None if into.hidden is None else torch.zeros_like(chunk.hidden, dtype=torch.float32)
    needs_scratch = row_pass is not None or dtype != head.weight.dtype or into.bias is not None
    width = max(1, backend.backward_columns(head, needs_scratch))
    vocab = len(head.weight)
    for start in range(0, vocab, width):
        columns = slice(start, min(start + width, vocab))
        if row_pass is None:
            block = workspace[:, columns].to(dtype)
        else:
            block = backend.row_pass(workspace[:, columns], row_pass, dtype)
            put_labels(block, chunk.labels - start, label_grads)
        if grad_hidden is not None:
            _multiply_into(grad_hidden, block, head.weight[columns].to(dtype), add=True)
        if into.weight is not None:
            _multiply_into(into.weight[columns], block.T, scaled_hidden, add=into.started)
        if into.bias is not None:
            _multiply_into(into.bias[columns, None], block.T, scale[:, None].to(dtype), add=True)
        del block  # or two would be live at once
    into.started = True
    if grad_hidden is None:
        return None
    return grad_hidden.mul_(scale[:, None])


def _plan_row_pass(
    head: Head, chunk: Chunk, stats: RowStats, grad_logprobs: Tensor, grad_entropy: Tensor | None
) -> tuple[RowPass, Tensor]:
    """Return the pass's coefficients, and the label's own gradient, which comes from the float32 statistics."""
    if grad_entropy is None:
        grad_entropy = torch.zeros_like(grad_logprobs)
    inv_total = (-stats.log_total).exp()
    constant = -(grad_logprobs + grad_entropy * (stats.entropy - stats.log_total)) * inv_total
    slope = -grad_entropy * inv_total
    label_grads = grad_logprobs * (stats.rest * inv_total)
    label_grads -= grad_entropy * stats.logprob.exp() * (stats.logprob.clamp(min=ABSENT) + stats.entropy)
    inv_cap = None
    if head.softcap is not None:
        inv_cap = 1 / (chunk.inv_temperature * head.softcap)
        label_grads *= 1 - (stats.target * inv_cap).square()
    ref = stats.ref.clone()  # aligned, so that Triton reuses its kernel
    return RowPass(constant, slope, ref, inv_cap), label_grads


def cpu_has_bf16() -> bool:
    """Without these instructions, torch's bf16 GEMMs are many times slower than its float32 ones."""
    return torch.cpu._is_avx512_bf16_supported()


def _gemm_dtype(head: Head) -> torch.dtype:
    """The workspace's own dtype where the hardware multiplies it fast, and otherwise float32."""
    if head.weight.is_cuda:
        return head.workspace_dtype
    if head.weight.is_cpu and head.weight.dtype == torch.bfloat16 and cpu_has_bf16():
        return head.workspace_dtype
    return torch.float32


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """Add a product to a float32 total, or with `add` false, replace the total."""
    beta = 1 if add else 0
    if left.dtype == torch.float32:
        total.addmm_(left, right, beta=beta)
    elif left.is_cuda:
        torch.addmm(total, left, right, beta=beta, out_dtype=torch.float32, out=total)
    elif add:  # torch has no CPU kernel from bf16 to float32
        total += left @ right
    else:
        total.copy_(left @ right)
