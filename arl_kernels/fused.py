"""`fused_policy_loss`: streams whole turns through the forward GEMM, the loss and both backward GEMMs."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels.arguments import HEAD_ARGS, HEAD_LEAVES, HEAD_SCHEMA, HeadCall, head_call
from arl_kernels.config import LossConfig, LossStats
from arl_kernels.loss_arguments import LOSS_SCHEMA, LossCall, NamedArgument, loss_call
from arl_kernels.loss_plan import LossPlan, loss_stats
from arl_kernels.ops import define, fake_gradients, pad_with_none, refuse_second_derivative, wanted_gradients
from arl_kernels.records import NUM_SUMS, RowStats
from arl_kernels.schedule import Schedule, scored_rows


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
    like = NamedArgument("labels", labels)
    call = loss_call(
        like, old_logprobs, advantages, cu_seqlens, config, ref_logprobs, rollout_logprobs, num_tokens, num_sequences
    )
    loss, sums, logprobs, entropy, *_ = _forward(*head, *call, wanted_gradients(head))
    return loss, loss_stats(sums, logprobs=logprobs.detach(), entropy=entropy.detach())


def _whole_segments(starts: list[int], limit: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of segments that have at most `limit` scored rows. A longer segment has a range to itself."""
    num_segments = len(starts) - 1
    first = 0
    while first < num_segments:
        end_that_fits = bisect_right(starts, starts[first] + limit) - 1
        end = max(first + 1, end_that_fits)
        yield first, end
        first = end


@define(
    "fused_policy_loss",
    f"({HEAD_SCHEMA}, {LOSS_SCHEMA}, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _forward(*args: Any) -> tuple[Tensor, ...]:
    """Return the loss, its sums, each row's log-prob and entropy, and the gradients of hidden, weight and bias."""
    call = HeadCall(*args[:HEAD_ARGS])
    *loss_args, wanted = args[HEAD_ARGS:]
    needs_gradients = any(wanted)
    schedule = Schedule(call)
    host_rows = scored_rows(call)
    plan = LossPlan(LossCall(*loss_args), host_rows)
    starts = plan.bounds.tolist()
    rows = host_rows.to(schedule.device)
    bounds = plan.bounds.to(schedule.device)

    zeros = call.inv_temperature.new_zeros
    logprobs = zeros(len(rows))
    entropy = zeros(len(rows))
    sums = zeros(NUM_SUMS)
    tokens = plan.tokens(logprobs, entropy if plan.terms.entropy_coef else None)  # the loop fills both in place
    grads = schedule.new_gradients(wanted, _saved_dtype(call))
    storage = schedule.new_storage(len(rows) if needs_gradients else 0)
    for first, end in _whole_segments(starts, schedule.chunk_rows):
        start = starts[first]
        stop = starts[end]
        if start == stop:
            continue
        scored = rows[start:stop]
        keep = needs_gradients and len(scored) <= schedule.chunk_rows  # a longer turn is recomputed
        stats = schedule.score(scored, storage if keep else None)
        row_stats = RowStats(*stats)
        logprobs[start:stop] = row_stats.logprob
        entropy[start:stop] = row_stats.entropy

        local_bounds = bounds[first : end + 1] - start
        result = schedule.backend.segment_loss(tokens.between(start, stop), local_bounds, plan.terms, plan.scale)
        sums += result.sums
        if needs_gradients:
            grad_entropy = None if tokens.entropy is None else result.grad_entropy
            schedule.backpropagate(scored, stats, storage, result.grad_logprobs, grad_entropy, grads, filled=keep)

    loss, sums = plan.finish(sums)
    return loss, sums, schedule.scatter(logprobs, rows), schedule.scatter(entropy, rows), *schedule.finish(grads)


def _saved_dtype(call: HeadCall) -> torch.dtype:
    # In float16 the hidden gradient would underflow before a loss scale reaches it.
    return torch.float32 if call.hidden.dtype == torch.float16 else call.hidden.dtype


@_forward.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:HEAD_ARGS])
    wanted = args[-1]
    floats = call.inv_temperature.new_empty
    loss = floats(())
    sums = floats(NUM_SUMS)
    logprobs = floats(call.labels.shape)
    entropy = floats(call.labels.shape)
    return loss, sums, logprobs, entropy, *fake_gradients(call, wanted, _saved_dtype(call))


def _scale(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply a saved gradient by the loss's own gradient, and round it to `dtype`, in one pass."""
    factor = factor.reshape(1)  # with no dimension, CUDA would round it to the gradient's dtype
    is_traced = type(grad) is not Tensor
    if is_traced:  # a compiler cannot follow `out`, but fuses the two steps itself
        return (grad * factor).to(dtype)
    last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
    if last_use and grad.is_cpu and grad.dtype == dtype and factor == 1:
        return grad  # without a copy. On a GPU, reading the factor would be a host sync
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _loss, sums, logprobs, entropy, *grads = output
    ctx.set_materialize_grads(False)  # or autograd would fill a second [V, H] with zeros
    ctx.mark_non_differentiable(sums, logprobs, entropy, *grads)
    ctx.save_for_backward(*grads)
    ctx.dtypes = [None if leaf is None else leaf.dtype for leaf in inputs[:HEAD_LEAVES]]


def _autograd_backward(ctx: Any, grad_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("fused_policy_loss")
    wanted = ctx.needs_input_grad[:HEAD_LEAVES]
    grads: list[Tensor | None] = []
    for saved, dtype, is_wanted in zip(ctx.saved_tensors, ctx.dtypes, wanted, strict=True):
        if is_wanted and grad_loss is not None:
            grads.append(_scale(saved, grad_loss, dtype))
        else:
            grads.append(None)
    return pad_with_none(grads, len(ctx.needs_input_grad))


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
