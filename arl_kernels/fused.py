"""`fused_policy_loss`: makes the gradients with the loss, and hands them to autograd in the backward pass."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels import backends
from arl_kernels.arguments import HEAD_ARGS, HEAD_LEAVES, HEAD_SCHEMA, HeadCall, check_weight_grad, head_call
from arl_kernels.config import LossConfig, LossStats
from arl_kernels.gradients import round_halves, scale_and_round
from arl_kernels.loss_arguments import LOSS_SCHEMA, LossCall, NamedArgument, checked_loss_scale, loss_call
from arl_kernels.loss_plan import loss_stats
from arl_kernels.ops import (
    define,
    fake_gradients,
    pad_with_none,
    refuse_second_derivative,
    wanted_gradients,
    without_autocast,
)
from arl_kernels.records import NUM_SUMS, RowStats
from arl_kernels.schedule import NUM_STATS, workspace_budget
from arl_kernels.stream import Stream, saved_dtype

SCALE_TOLERANCE = 1e-6  # a product of several factors may round otherwise in the backward pass
_WRONG_SCALE = (
    "fused_policy_loss has added to weight_grad for a loss that is multiplied by loss_scale, but the backward pass "
    "multiplies it by another number. Pass that number as loss_scale, and zero weight_grad."
)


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
    loss_scale: float | Tensor | None = None,
    weight_grad: Tensor | None = None,
    workspace_bytes: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, LossStats]:
    """Return `policy_loss` of `linear_logprobs`, for packed action rows `hidden` [A, H], in three GEMMs at any A.

    The arguments are theirs. A row with label -100 counts for nothing, in the terms and in the counts. The statistics
    also hold each token's log-prob and entropy. The gradients are made during this call, so use `torch.no_grad()`
    when no backward pass will follow.

    Args:
        loss_scale: What the caller will multiply the loss by before `backward()`; by default 1. The loss comes back
            unscaled, and the gradients are made for this factor. Any other costs one more pass over them.
        weight_grad: A float32 buffer shaped like `weight`, such as Megatron's `main_grad`. This call adds
            `loss_scale` times the weight's gradient to it, and `weight` gets none. Exactly one backward pass must
            follow, and it raises if the loss was multiplied by anything but `loss_scale`.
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
    like = NamedArgument("labels", labels, beside=("hidden", hidden))
    call = loss_call(
        like, old_logprobs, advantages, cu_seqlens, config, ref_logprobs, rollout_logprobs, num_tokens, num_sequences
    )
    scale = checked_loss_scale(loss_scale, hidden.device)
    if weight_grad is not None:
        check_weight_grad(weight_grad, weight)
    if weight_grad is not None and torch.is_grad_enabled():
        loss, sums, stats, *_ = _with_buffer(head, call, scale, weight_grad)
    else:
        function = _forward if torch.compiler.is_compiling() else _InPlace.apply
        loss, sums, stats, *_ = function(*head, *call, scale, wanted_gradients(head))
    rows = RowStats(*stats.detach().unbind())
    return loss, loss_stats(sums, logprobs=rows.logprob, entropy=rows.entropy)


@define(
    "fused_policy_loss",
    f"({HEAD_SCHEMA}, {LOSS_SCHEMA}, Tensor? loss_scale, bool[] wanted) -> ({', '.join(['Tensor'] * 7)})",
)
def _forward(*args: Any) -> tuple[Tensor, ...]:
    """Return what `Stream.run` does."""
    *loss_args, loss_scale, wanted = args[HEAD_ARGS:]
    return Stream(HeadCall(*args[:HEAD_ARGS]), LossCall(*loss_args), loss_scale).run(wanted)


@_forward.register_fake
def _forward_shapes(*args: Any) -> tuple[Tensor, ...]:
    call = HeadCall(*args[:HEAD_ARGS])
    wanted = args[-1]
    loss = call.new_floats()
    sums = call.new_floats(NUM_SUMS)
    stats = call.new_floats(NUM_STATS, *call.labels.shape)
    return loss, sums, stats, *fake_gradients(call, wanted, saved_dtype(call))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call = HeadCall(*inputs[:HEAD_ARGS])
    loss_scale = inputs[-2]
    _loss, sums, stats, *grads = output
    ctx.set_materialize_grads(False)  # or autograd would fill a second [V, H] with zeros
    ctx.mark_non_differentiable(sums, stats, *grads)
    ctx.save_for_backward(loss_scale, *grads)
    ctx.dtype = call.hidden.dtype
    ctx.bias_dtype = None if call.bias is None else call.bias.dtype
    ctx.backend = call.backend
    ctx.budget = workspace_budget(call)
    ctx.owns_gradients = False


def _autograd_backward(ctx: Any, grad_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("fused_policy_loss")
    if grad_loss is None:
        return pad_with_none([], len(ctx.needs_input_grad))
    loss_scale, hidden, weight, second_half, bias = ctx.saved_tensors
    factor = grad_loss if loss_scale is None else grad_loss / loss_scale
    is_traced = type(hidden) is not Tensor
    # The saved gradients are changed in place, unless another backward pass may need them.
    last_use = ctx.owns_gradients and not torch._C._autograd._get_current_graph_task_keep_graph()

    def scaled(grad: Tensor, dtype: torch.dtype) -> Tensor:
        if is_traced:  # a compiler cannot follow `out`, but fuses the two steps itself
            return (grad * factor.reshape(1)).to(dtype)
        if last_use and grad.dtype == dtype:
            return backends.choose(ctx.backend, grad.device).rescale(grad, factor)
        return scale_and_round(grad, factor, out=torch.empty_like(grad, dtype=dtype))

    def weight_gradient() -> Tensor:
        if weight.dtype == ctx.dtype:
            return scaled(weight, ctx.dtype)
        if last_use:
            return round_halves(weight, second_half, ctx.dtype, ctx.budget, factor)
        return torch.cat([scaled(weight, ctx.dtype), scaled(second_half, ctx.dtype)])

    wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:HEAD_LEAVES]
    grads = [
        scaled(hidden, ctx.dtype) if wants_hidden else None,
        weight_gradient() if wants_weight else None,
        scaled(bias, ctx.bias_dtype) if wants_bias else None,
    ]
    return pad_with_none(grads, len(ctx.needs_input_grad))


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)


class _InPlace(torch.autograd.Function):
    """The op, for a caller that drops the gradients among its results. The backward pass may then use them up."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        output: tuple[Tensor, ...] = _forward(*args)
        _setup_context(ctx, args, output)
        ctx.owns_gradients = type(output[0]) is Tensor  # and not a tracer's
        return output

    backward = staticmethod(_autograd_backward)


class _WithBuffer(torch.autograd.Function):
    """The stream, adding to the caller's buffer. It is no op, since one with a derivative may change no input."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *_leaves, stream, loss_scale, weight_grad = args
        wants_hidden, _, wants_bias = ctx.needs_input_grad[:HEAD_LEAVES]
        with without_autocast(weight_grad.device):
            output: tuple[Tensor, ...] = stream.run([wants_hidden, False, wants_bias], weight_grad)
        _loss, sums, stats, hidden, _, _, bias = output
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(sums, stats)
        ctx.save_for_backward(loss_scale, hidden, bias)
        ctx.was_differentiated = False
        return output[:3]

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("fused_policy_loss")
        if ctx.was_differentiated:
            raise RuntimeError("fused_policy_loss has added to weight_grad once, so it allows one backward pass.")
        ctx.was_differentiated = True
        loss_scale, hidden, bias = ctx.saved_tensors
        factor = grad_loss if loss_scale is None else grad_loss / loss_scale
        torch._assert_async((factor - 1).abs() <= SCALE_TOLERANCE, _WRONG_SCALE)  # on a GPU, with no host sync
        wants_hidden, _wants_weight, wants_bias = ctx.needs_input_grad[:HEAD_LEAVES]
        grads = [hidden if wants_hidden else None, None, bias if wants_bias else None]  # autograd rounds them
        return pad_with_none(grads, len(ctx.needs_input_grad))


@torch._disable_dynamo
def _with_buffer(head: HeadCall, call: LossCall, loss_scale: Tensor | None, weight_grad: Tensor) -> Any:
    if torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "fused_policy_loss is running inside a backward pass, as under activation checkpointing, and could add "
            "to weight_grad twice. Call it outside the checkpoint: it stores no logits."
        )
    return _WithBuffer.apply(*head.leaves, Stream(head, call, loss_scale), loss_scale, weight_grad)
