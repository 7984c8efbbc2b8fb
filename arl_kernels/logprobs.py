"""`linear_logprobs`: keeps its workspace for the backward pass if the scored rows fit, and recomputes it if not."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels.arguments import (
    HEAD_ARGS,
    HEAD_LEAVES,
    HEAD_SCHEMA,
    HEAD_TENSORS,
    HeadCall,
    check_weight_grad,
    head_call,
)
from arl_kernels.ops import (
    define,
    fake_gradients,
    pad_with_none,
    refuse_second_derivative,
    wanted_gradients,
    without_autocast,
)
from arl_kernels.records import RowStats, Upstream, workspace_dtype_for
from arl_kernels.schedule import NUM_STATS, Schedule, scored_rows
from arl_kernels.transfers import to_device, to_host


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
    weight_grad: Tensor | None = None,
    workspace_bytes: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Return each label's log-probability and, if asked, each position's entropy, as float32 shaped like `labels`.

    The logits are `cap(logit_scale * (hidden @ weight.T + bias)) / temperature`, and are never stored.

    Args:
        hidden: [..., H], in float32, bfloat16 or float16.
        weight: [V, H]. With `group`, this rank's shard; shards are equal and in rank order.
        labels: [...], already shifted. A position with label -100 costs no work, returns 0 and gets no gradient.
            They are checked on the host, so labels that are already there save a sync.
        mask: [...]. A false position is treated like label -100.
        temperature: At least 1e-6: a number, or a tensor that broadcasts to `labels`.
        bias: [V], sharded like `weight`.
        softcap: Makes cap(u) = softcap * tanh(u / softcap).
        vocab_size: The number of real ids over all shards. Later rows of `weight` are padding.
        group: The ranks that share the vocabulary. The hidden gradient comes back summed over them.
        entropy: Also return the entropy, which is differentiable.
        weight_grad: A float32 buffer shaped like `weight`, such as Megatron's `main_grad`. The backward pass adds
            the weight's gradient to it, and gives `weight` none.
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
    if weight_grad is not None:
        check_weight_grad(weight_grad, weight)
    if weight_grad is not None and torch.is_grad_enabled():
        logprobs, entropies = _with_buffer(call, weight_grad)
    else:
        logprobs, entropies, *_ = _forward(*call, any(wanted_gradients(call)))
    if not entropy:
        return logprobs.view(labels.shape), None
    return logprobs.view(labels.shape), entropies.view(labels.shape)


@define("linear_logprobs", f"({HEAD_SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
def _forward(*args: Any) -> tuple[Tensor, ...]:
    """Return the log-probs and entropies, and for the backward pass the scored rows, their statistics and workspace."""
    call = HeadCall(*args[:HEAD_ARGS])
    needs_gradients = args[-1]
    schedule = Schedule(call)
    host_rows = scored_rows(call, *to_host(call.labels, call.inv_temperature))
    rows = to_device(host_rows, schedule.device)
    stats = call.new_floats(NUM_STATS, len(rows))
    if needs_gradients and 0 < len(rows) <= schedule.kept_rows:
        storage = schedule.kept_storage(len(rows))
        schedule.score_chunk(schedule.gather(rows), stats, storage)
    else:
        storage = stats.new_empty(0, dtype=schedule.head.workspace_dtype)
        schedule.score(rows, stats)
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
    logprobs = call.new_floats(*call.labels.shape)
    entropy = call.new_floats(*call.labels.shape)
    rows = call.hidden.new_empty(num_scored, dtype=torch.int64)
    stats = logprobs.new_empty(NUM_STATS, num_scored)
    storage = call.hidden.new_empty(storage_size, dtype=workspace_dtype_for(call.weight.dtype))
    return logprobs, entropy, rows, stats, storage


def _gradients(*args: Any, weight_grad: Tensor | None = None) -> tuple[Tensor, ...]:
    """Return the gradients of hidden, weight and bias."""
    call = HeadCall(*args[:HEAD_ARGS])
    rows, stats, storage, grad_logprobs, grad_entropy, wanted = args[HEAD_ARGS:]
    schedule = Schedule(call)
    upstream = Upstream(
        logprobs=stats.new_zeros(len(rows)) if grad_logprobs is None else grad_logprobs[rows],
        entropy=None if grad_entropy is None else grad_entropy[rows],
    )
    grads = schedule.new_gradients(wanted, call.hidden.dtype, len(rows), weight_grad)
    if len(storage) > 0:
        schedule.backpropagate_chunk(schedule.gather(rows), stats, storage, upstream, grads, kept=True)
    else:
        schedule.recompute(rows, stats, schedule.new_storage(len(rows)), upstream, grads)
    grad_hidden, grad_weight, _, grad_bias = grads.finish()
    return grad_hidden, grad_weight, grad_bias


_backward = define(
    "linear_logprobs_backward",
    f"({HEAD_SCHEMA}, Tensor rows, Tensor stats, Tensor storage, Tensor? grad_logprobs, Tensor? grad_entropy, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor)",
)(_gradients)


@_backward.register_fake
def _backward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:HEAD_ARGS])
    grad_hidden, grad_weight, _, grad_bias = fake_gradients(call, args[-1], call.hidden.dtype)
    return grad_hidden, grad_weight, grad_bias


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _logprobs, _entropy, rows, stats, storage = output
    ctx.set_materialize_grads(False)  # entropy that is only logged must not cost a row pass
    ctx.mark_non_differentiable(rows, stats, storage)
    ctx.save_for_backward(*inputs[:HEAD_TENSORS], rows, stats, storage)
    ctx.options = inputs[HEAD_TENSORS:HEAD_ARGS]
    ctx.weight_grad = None


def _autograd_backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
    refuse_second_derivative("linear_logprobs")
    *head_tensors, rows, stats, storage = ctx.saved_tensors
    wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:HEAD_LEAVES]
    wanted = [wants_hidden, wants_weight and ctx.weight_grad is None, wants_bias]
    args = (*head_tensors, *ctx.options, rows, stats, storage, grad_logprobs, grad_entropy, wanted)
    if ctx.weight_grad is None:
        computed = _backward(*args)
    else:
        with without_autocast(stats.device):
            computed = _gradients(*args, weight_grad=ctx.weight_grad)
    grads = []
    for grad, leaf, is_wanted in zip(computed, head_tensors[:HEAD_LEAVES], wanted, strict=True):
        grads.append(grad.to(leaf.dtype) if is_wanted else None)
    return pad_with_none(grads, len(ctx.needs_input_grad))


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)


class _WithBuffer(torch.autograd.Function):
    """The op, with a backward pass that adds to the caller's buffer. An op with a derivative may change no input."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *head_args, weight_grad = args
        output = _forward(*head_args, True)
        _setup_context(ctx, args, output)
        ctx.weight_grad = weight_grad
        return output

    backward = staticmethod(_autograd_backward)


@torch._disable_dynamo
def _with_buffer(call: HeadCall, weight_grad: Tensor) -> tuple[Tensor, Tensor]:
    logprobs, entropies, *_ = _WithBuffer.apply(*call, weight_grad)
    return logprobs, entropies
