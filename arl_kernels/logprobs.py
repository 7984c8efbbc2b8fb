"""`linear_logprobs`: keeps its workspace for the backward pass if the scored rows fit, and recomputes it if not."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels.arguments import HEAD_SCHEMA, HEAD_TENSORS, HeadCall, head_call
from arl_kernels.ops import define, fake_gradients, refuse_second_derivative, wanted_gradients
from arl_kernels.records import Head, RowStats
from arl_kernels.schedule import NUM_STATS, Schedule, scored_rows

_HEAD_ARGS = len(HeadCall._fields)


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
    logprobs, entropies, *_ = _forward(*call, any(wanted_gradients(call)))
    return logprobs.view(labels.shape), entropies.view(labels.shape) if entropy else None


@define("linear_logprobs", f"({HEAD_SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
def _forward(*args: Any) -> tuple[Tensor, ...]:
    call, keep = HeadCall(*args[:_HEAD_ARGS]), args[-1]
    schedule = Schedule(call)
    rows = scored_rows(call).to(schedule.device)
    keep = keep and len(rows) <= schedule.chunk_rows
    storage = schedule.new_storage(len(rows) if keep else 0)
    stats = schedule.score(rows, storage if keep else None)
    results = RowStats(*stats)
    logprobs, entropy = (stats.new_zeros(len(call.labels)).index_copy_(0, rows, values) for values in results[:2])
    return logprobs, entropy, rows, stats, storage


@_forward.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call, context = HeadCall(*args[:_HEAD_ARGS]), torch.library.get_ctx()
    scored, kept = context.new_dynamic_size(), context.new_dynamic_size()
    dtype = Head(weight=call.weight, bias=None, logit_scale=1.0, softcap=None).workspace_dtype
    floats = call.inv_temperature.new_empty
    shape = call.labels.shape
    return (
        floats(shape),
        floats(shape),
        call.labels.new_empty(scored),
        floats(NUM_STATS, scored),
        floats(kept, dtype=dtype),
    )


@define(
    "linear_logprobs_backward",
    f"({HEAD_SCHEMA}, Tensor rows, Tensor stats, Tensor storage, Tensor? grad_logprobs, Tensor? grad_entropy, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor)",
)
def _backward(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:_HEAD_ARGS])
    rows, stats, storage, grad_logprobs, grad_entropy, wanted = args[_HEAD_ARGS:]
    schedule = Schedule(call)
    filled = len(storage) > 0
    grads = schedule.new_gradients(wanted, call.hidden.dtype)
    schedule.backpropagate(
        rows,
        stats,
        storage if filled else schedule.new_storage(len(rows)),
        stats.new_zeros(len(rows)) if grad_logprobs is None else grad_logprobs[rows],
        None if grad_entropy is None else grad_entropy[rows],
        grads,
        filled=filled,
    )
    return schedule.finish(grads)


@_backward.register_fake
def _backward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:_HEAD_ARGS])
    return fake_gradients(call, args[-1], call.hidden.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)  # entropy that is only logged must not cost a row pass
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs[:HEAD_TENSORS], *output[2:])
    ctx.options = inputs[HEAD_TENSORS:_HEAD_ARGS]


def _differentiate(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
    refuse_second_derivative("linear_logprobs")
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    grads = _backward(*saved[:HEAD_TENSORS], *ctx.options, *saved[HEAD_TENSORS:], grad_logprobs, grad_entropy, wanted)
    results = [grad.to(leaf.dtype) if want else None for grad, leaf, want in zip(grads, saved, wanted, strict=False)]
    return *results, *[None] * (len(ctx.needs_input_grad) - 3)


_forward.register_autograd(_differentiate, setup_context=_remember)
