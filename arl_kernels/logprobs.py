"""`linear_logprobs`: keeps its workspace for the backward pass if the scored rows fit, and recomputes it if not."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels.arguments import HEAD_ARGS, HEAD_LEAVES, HEAD_SCHEMA, HEAD_TENSORS, HeadCall, head_call
from arl_kernels.ops import define, fake_gradients, pad_with_none, refuse_second_derivative, wanted_gradients
from arl_kernels.records import RowStats, workspace_dtype_for
from arl_kernels.schedule import NUM_STATS, Schedule, scored_rows


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    entropy: bool = False,
    workspace_bytes: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Return each label's log-probability and, if asked, each position's entropy, as float32 shaped like `labels`.

    The logits are `cap(logit_scale * (hidden @ weight.T + bias)) / temperature`, and are never stored.

    Args:
        hidden: [..., H], in float32, bfloat16 or float16.
        weight: [V, H]. With `group`, this rank's shard; shards are equal and in rank order.
        labels: [...], already shifted. A position with label -100 costs no work, returns 0 and gets no gradient.
        mask: [...]. A false position is treated like label -100.
        temperature: At least 1e-6: a number, or a tensor that broadcasts to `labels`.
        bias: [V], sharded like `weight`.
        softcap: Makes cap(u) = softcap * tanh(u / softcap).
        vocab_size: The number of real ids over all shards. Later rows of `weight` are padding.
        group: The ranks that share the vocabulary. The hidden gradient comes back summed over them.
        entropy: Also return the entropy, which is differentiable.
        workspace_bytes: The budget for working memory: by default 1 GiB on a GPU and 256 MiB on a CPU.
        backend: "auto", "triton", "cpu" or "torch". A named backend that cannot run raises.
    """
    call = head_call(
        hidden,
        weight,
        labels,
        mask=mask,
        temperature=temperature,
        bias=bias,
        logit_scale=logit_scale,
        softcap=softcap,
        vocab_size=vocab_size,
        group=group,
        workspace_bytes=workspace_bytes,
        backend=backend,
    )
    needs_gradients = any(wanted_gradients(call))
    logprobs, entropies, *_ = _forward(*call, needs_gradients)
    if not entropy:
        return logprobs.view(labels.shape), None
    return logprobs.view(labels.shape), entropies.view(labels.shape)


@define("linear_logprobs", f"({HEAD_SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
def _forward(*args: Any) -> tuple[Tensor, ...]:
    """Return the log-probs and entropies, and for the backward pass the scored rows, their statistics and workspace."""
    call = HeadCall(*args[:HEAD_ARGS])
    needs_gradients = args[-1]
    schedule = Schedule(call)
    rows = scored_rows(call).to(schedule.device)
    keep = needs_gradients and len(rows) <= schedule.chunk_rows
    storage = schedule.new_storage(len(rows) if keep else 0)
    stats = schedule.score(rows, storage if keep else None)
    row_stats = RowStats(*stats)
    logprobs = schedule.scatter(row_stats.logprob, rows)
    entropy = schedule.scatter(row_stats.entropy, rows)
    return logprobs, entropy, rows, stats, storage


@_forward.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:HEAD_ARGS])
    context = torch.library.get_ctx()
    num_scored = context.new_dynamic_size()
    storage_size = context.new_dynamic_size()
    floats = call.inv_temperature.new_empty
    logprobs = floats(call.labels.shape)
    entropy = floats(call.labels.shape)
    rows = call.labels.new_empty(num_scored)
    stats = floats(NUM_STATS, num_scored)
    storage = floats(storage_size, dtype=workspace_dtype_for(call.weight.dtype))
    return logprobs, entropy, rows, stats, storage


@define(
    "linear_logprobs_backward",
    f"({HEAD_SCHEMA}, Tensor rows, Tensor stats, Tensor storage, Tensor? grad_logprobs, Tensor? grad_entropy, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor)",
)
def _backward(*args: Any) -> tuple[Tensor, ...]:
    """Return the gradients of hidden, weight and bias."""
    call = HeadCall(*args[:HEAD_ARGS])
    rows, stats, storage, grad_logprobs, grad_entropy, wanted = args[HEAD_ARGS:]
    schedule = Schedule(call)
    filled = len(storage) > 0
    grads = schedule.new_gradients(wanted, call.hidden.dtype)
    if not filled:
        storage = schedule.new_storage(len(rows))
    grad_logprobs = stats.new_zeros(len(rows)) if grad_logprobs is None else grad_logprobs[rows]
    if grad_entropy is not None:
        grad_entropy = grad_entropy[rows]
    schedule.backpropagate(rows, stats, storage, grad_logprobs, grad_entropy, grads, filled=filled)
    return schedule.finish(grads)


@_backward.register_fake
def _backward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:HEAD_ARGS])
    wanted = args[-1]
    return fake_gradients(call, wanted, call.hidden.dtype)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _logprobs, _entropy, rows, stats, storage = output
    ctx.set_materialize_grads(False)  # entropy that is only logged must not cost a row pass
    ctx.mark_non_differentiable(rows, stats, storage)
    ctx.save_for_backward(*inputs[:HEAD_TENSORS], rows, stats, storage)
    ctx.options = inputs[HEAD_TENSORS:HEAD_ARGS]


def _autograd_backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
    refuse_second_derivative("linear_logprobs")
    *head_tensors, rows, stats, storage = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:HEAD_LEAVES])
    computed = _backward(*head_tensors, *ctx.options, rows, stats, storage, grad_logprobs, grad_entropy, wanted)
    grads = []
    for grad, leaf, is_wanted in zip(computed, head_tensors[:HEAD_LEAVES], wanted, strict=True):
        grads.append(grad.to(leaf.dtype) if is_wanted else None)
    return pad_with_none(grads, len(ctx.needs_input_grad))


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
