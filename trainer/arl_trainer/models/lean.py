"""Runs a Transformers model's layers on the C++ kernels, for the builtin engine and the learner on a CPU.

Each layer passes over its memory once, and keeps little for the backward pass: on a CPU, touching fresh memory costs
more than recomputing. A weight that has a float32 `main_grad` gets its gradient added to that, and gets no `grad`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from arl_kernels.backends.cpu_layers import Kernels

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # these have the same norm, MLP and rotary embeddings


def make_lean(model: Any, kernels: Kernels) -> None:
    """Replace the forward of each layer that has a kernel. Inputs that are not on the CPU still take the usual one."""
    for module in model.modules():
        lean = _lean_forward(module, model.config)
        if lean is not None:
            module.forward = partial(_lean_or_usual, partial(lean, kernels, module), module.forward)


def _lean_forward(module: Any, config: Any) -> Callable[..., Any] | None:
    if type(module) is torch.nn.Linear:
        return _linear
    if config.model_type not in FAMILIES:
        return None
    if type(module) is torch.nn.Embedding:
        return _embedding
    kind = type(module).__name__
    if kind.endswith("RMSNorm"):
        return _norm
    if kind.endswith("MLP") and config.hidden_act == "silu":
        return _mlp
    if kind.endswith("Attention") and config._attn_implementation != "eager":  # which has no entry in the interface
        return _attention
    return None


def _lean_or_usual(lean: Callable[..., Any], usual: Callable[..., Any], hidden_states: Tensor, **options: Any) -> Any:
    forward = lean if hidden_states.is_cpu and hidden_states.numel() else usual
    return forward(hidden_states, **options)


def _linear(kernels: Kernels, module: Any, states: Tensor) -> Any:
    if torch.is_grad_enabled():
        return _Linear.apply(kernels, states, module.weight, module.bias)
    return _project(kernels, states, module.weight, module.bias)


def _embedding(_kernels: Kernels, module: Any, tokens: Tensor) -> Any:
    if hasattr(module.weight, "main_grad"):
        return _Embedding.apply(tokens, module.weight, module.padding_idx)
    return torch.nn.functional.embedding(tokens, module.weight, module.padding_idx)


def _norm(kernels: Kernels, module: Any, states: Tensor) -> Any:
    if torch.is_grad_enabled():
        return _Norm.apply(kernels, states, module.weight, module.variance_epsilon)
    return kernels.norm(states, module.weight, module.variance_epsilon)


def _mlp(kernels: Kernels, module: Any, states: Tensor) -> Any:
    gate = module.gate_proj(states)
    up = module.up_proj(states)
    down = module.down_proj
    if not torch.is_grad_enabled():
        return down(kernels.gate(gate, up))  # through the module, on which the engine hooks LoRA's adapters
    if type(down) is torch.nn.Linear and down.bias is None:
        return _GatedProjection.apply(kernels, gate, up, down.weight)
    return down(_Gate.apply(kernels, gate, up))


def _attention(
    kernels: Kernels,
    module: Any,
    states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    cache: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The families' own forward, but for the kernel that rotates."""
    by_head = (*states.shape[:-1], -1, module.head_dim)
    query, key, value = (layer(states).view(by_head) for layer in (module.q_proj, module.k_proj, module.v_proj))
    if hasattr(module, "q_norm"):
        query = module.q_norm(query)
        key = module.k_norm(key)
    cos, sin = (angles.expand(states.shape[0], -1, -1) for angles in position_embeddings)
    rotate = partial(_Rotation.apply, kernels) if torch.is_grad_enabled() else kernels.rotate
    query = rotate(query, cos, sin).transpose(1, 2)
    key = rotate(key, cos, sin).transpose(1, 2)
    value = value.transpose(1, 2)
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx, kwargs=options)

    window = getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))
    attend = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
    out, _ = attend(module, query, key, value, attention_mask, scaling=module.scaling, sliding_window=window, **options)
    return module.o_proj(out.flatten(-2)), None


def _rows(states: Tensor) -> Tensor:
    return states.reshape(-1, states.shape[-1])


def _project(kernels: Kernels, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = _rows(states)
    if bias is None:
        out = kernels.product(rows, weight.T)
    else:
        out = bias.repeat(rows.shape[0], 1)
        kernels.add_product(out, rows, weight.T)
    # Not a view, since autograd forbids changing in place a view that a Function returns.
    return out.resize_(*states.shape[:-1], weight.shape[0])


def _weight_gradient(kernels: Kernels, main_grad: Tensor | None, grad: Tensor, states: Tensor) -> Tensor | None:
    if main_grad is None:
        return kernels.product(_rows(grad).T, _rows(states))
    kernels.add_product(main_grad, _rows(grad).T, _rows(states))
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.kernels = kernels
        ctx.main_grad = getattr(weight, "main_grad", None)
        ctx.save_for_backward(states if weight.requires_grad else None, weight)
        return _project(kernels, states, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        _, needs_states, needs_weight, needs_bias = ctx.needs_input_grad
        grad_states = _project(ctx.kernels, grad, weight.T) if needs_states else None
        grad_weight = _weight_gradient(ctx.kernels, ctx.main_grad, grad, states) if needs_weight else None
        grad_bias = _rows(grad).sum(0) if needs_bias else None
        return None, grad_states, grad_weight, grad_bias


class _Embedding(torch.autograd.Function):
    """Adds to the tokens' rows of `main_grad`, where torch would build a gradient for the whole vocabulary."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Any, padding: int | None) -> Tensor:
        ctx.main_grad = weight.main_grad
        ctx.padding = padding
        ctx.save_for_backward(tokens)
        return torch.nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        (tokens,) = ctx.saved_tensors
        if ctx.padding is not None:
            grad = grad.masked_fill((tokens == ctx.padding)[..., None], 0)
        ctx.main_grad.index_add_(0, tokens.flatten(), _rows(grad).float())
        return None, None, None


class _Norm(torch.autograd.Function):
    """RMSNorm that keeps only its input."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.kernels = kernels
        ctx.epsilon = epsilon
        ctx.save_for_backward(states, weight)
        return kernels.norm(states, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, None]:
        states, weight = ctx.saved_tensors
        grad_states, grad_weight = ctx.kernels.norm_gradients(states, weight, ctx.epsilon, grad)
        return None, grad_states, grad_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.kernels.rotate(grad, *ctx.saved_tensors, backwards=True), None, None


class _Gate(torch.autograd.Function):
    """SwiGLU, before a down projection that has a bias or an adapter."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return kernels.gate(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        _, grad_gate, grad_up = ctx.kernels.gate_gradients(*ctx.saved_tensors, grad.clone())
        return None, grad_gate, grad_up


class _GatedProjection(torch.autograd.Function):
    """SwiGLU and the down projection. It keeps `gate` and `up`, and recomputes their product."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.main_grad = getattr(weight, "main_grad", None)
        ctx.save_for_backward(gate, up, weight)
        return _project(kernels, kernels.gate(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        grad_inner = _project(ctx.kernels, grad, weight.T)
        inner, grad_gate, grad_up = ctx.kernels.gate_gradients(gate, up, grad_inner)
        *_, needs_weight = ctx.needs_input_grad
        grad_weight = _weight_gradient(ctx.kernels, ctx.main_grad, grad, inner) if needs_weight else None
        return None, grad_gate, grad_up, grad_weight
