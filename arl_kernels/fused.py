"""`fused_policy_loss`: streams whole turns through the forward GEMM, the loss and both backward GEMMs."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels.arguments import HEAD_SCHEMA, HeadCall, head_call
from arl_kernels.config import LossConfig, LossStats
from arl_kernels.loss_arguments import LOSS_SCHEMA, NUM_SUMS, LossCall, loss_call
from arl_kernels.loss_plan import LossPlan, loss_stats
from arl_kernels.ops import define, fake_gradients, refuse_second_derivative, wanted_gradients
from arl_kernels.schedule import Schedule, scored_rows

_HEAD_ARGS = len(HeadCall._fields)


def fused_policy_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    old_logprobs: Tensor | None,
    advantages: Tensor,
    cu_seqlens: Tensor,
    config: LossConfig,
    *,
    temperature: float | Tensor = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    ref_logprobs: Tensor | None = None,
    rollout_logprobs: Tensor | None = None,
    num_tokens: float | Tensor | None = None,
    num_sequences: float | Tensor | None = None,
    workspace_bytes: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, LossStats]:
    """Return `policy_loss` of `linear_logprobs`, for packed action rows `hidden` [A, H], in three GEMMs at any A.

    The arguments are theirs. A row with label -100 counts for nothing, in the terms and in the counts. The statistics
    also hold each token's log-prob and entropy. The gradients are made during this call, so use `torch.no_grad()`
    when no backward pass will follow.
    """
    head = head_call(
        hidden,
        weight,
        labels,
        mask=None,
        temperature=temperature,
        bias=bias,
        logit_scale=logit_scale,
        softcap=softcap,
        vocab_size=vocab_size,
        group=group,
        workspace_bytes=workspace_bytes,
        backend=backend,
    )
    like = "labels", labels
    call = loss_call(
        like, old_logprobs, advantages, cu_seqlens, config, ref_logprobs, rollout_logprobs, num_tokens, num_sequences
    )
    loss, sums, logprobs, entropy, *_ = _stream(*head, *call, wanted_gradients(head))
    return loss, loss_stats(sums, logprobs=logprobs.detach(), entropy=entropy.detach())


def _whole_segments(starts: list[int], limit: int) -> Iterator[tuple[int, int]]:
    """Group segments into runs of at most `limit` scored rows. A longer segment makes a run of its own."""
    first = 0
    while first < len(starts) - 1:
        last = max(first + 1, bisect_right(starts, starts[first] + limit) - 1)
        yield first, last
        first = last


@define(
    "fused_policy_loss",
    f"({HEAD_SCHEMA}, {LOSS_SCHEMA}, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _stream(*args: Any) -> tuple[Tensor, ...]:
    call, wanted = HeadCall(*args[:_HEAD_ARGS]), args[-1]
    schedule, rows = Schedule(call), scored_rows(call)
    plan = LossPlan(LossCall(*args[_HEAD_ARGS:-1]), rows)
    starts = plan.bounds.tolist()
    rows, bounds = rows.to(schedule.device), plan.bounds.to(schedule.device)

    logprobs, entropy, sums = (call.inv_temperature.new_zeros(n) for n in (len(rows), len(rows), NUM_SUMS))
    tokens = plan.tokens(logprobs, entropy if plan.terms.entropy_coef else None)
    grads = schedule.new_gradients(wanted, _saved_dtype(call))
    storage = schedule.new_storage(len(rows) if any(wanted) else 0)
    for first, last in _whole_segments(starts, schedule.chunk_rows):
        start, stop = starts[first], starts[last]
        if start == stop:
            continue
        scored = rows[start:stop]
        keep = any(wanted) and len(scored) <= schedule.chunk_rows
        stats = schedule.score(scored, storage if keep else None)
        logprobs[start:stop], entropy[start:stop] = stats[:2]
        local_bounds = bounds[first : last + 1] - start
        result = schedule.backend.segment_loss(tokens.between(start, stop), local_bounds, plan.terms, plan.scale)
        sums += result.sums
        if any(wanted):
            grad_entropy = None if tokens.entropy is None else result.grad_entropy
            schedule.backpropagate(scored, stats, storage, result.grad_logprobs, grad_entropy, grads, filled=keep)
    per_row = (sums.new_zeros(len(call.labels)).index_copy_(0, rows, values) for values in (logprobs, entropy))
    return *plan.finish(sums), *per_row, *schedule.finish(grads)


def _saved_dtype(call: HeadCall) -> torch.dtype:
    # In float16 the hidden gradient would underflow before a loss scale reaches it.
    return torch.float32 if call.hidden.dtype == torch.float16 else call.hidden.dtype


@_stream.register_fake
def _stream_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:_HEAD_ARGS])
    results = (
        call.inv_temperature.new_empty(shape) for shape in ((), (NUM_SUMS,), call.labels.shape, call.labels.shape)
    )
    return *results, *fake_gradients(call, args[-1], _saved_dtype(call))


def _scale(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply and round in one pass. A tracing compiler cannot follow `out`, but fuses the two itself."""
    factor = factor.reshape(1)  # with no dimension, CUDA would round it to the gradient's dtype
    if type(grad) is not Tensor:
        return (grad * factor).to(dtype)
    last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
    if last_use and grad.is_cpu and grad.dtype == dtype and factor == 1:
        return grad
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)  # or autograd would fill a second [V, H] with zeros
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[4:])
    ctx.dtypes = [None if leaf is None else leaf.dtype for leaf in inputs[:3]]


def _differentiate(ctx: Any, grad_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("fused_policy_loss")
    wanted = ctx.needs_input_grad
    grads = [
        _scale(grad, grad_loss, dtype) if want and grad_loss is not None else None
        for grad, dtype, want in zip(ctx.saved_tensors, ctx.dtypes, wanted, strict=False)
    ]
    return *grads, *[None] * (len(wanted) - 3)


_stream.register_autograd(_differentiate, setup_context=_remember)
