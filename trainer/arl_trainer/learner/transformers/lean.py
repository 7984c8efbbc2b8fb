"""Norms and MLPs that keep less for the backward pass. On a CPU, touching fresh memory costs more than recomputing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # these have the same norm and the same MLP


def make_lean(model: Any) -> None:
    """Replace the forward of the model's norms and MLPs. The new ones run only in float32 on a CPU."""
    if model.config.model_type not in FAMILIES:
        return
    for module in model.modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            _replace_forward(module, _norm)
        elif kind.endswith("MLP") and model.config.hidden_act == "silu" and _is_plain(module.down_proj):
            _replace_forward(module, _mlp)


def _replace_forward(module: Any, lean: Callable[[Any, Tensor], Tensor]) -> None:
    module.forward = partial(_lean_or_usual, partial(lean, module), module.forward)


def _is_plain(layer: torch.nn.Module) -> bool:
    return type(layer) is torch.nn.Linear and layer.bias is None


def _lean_or_usual(lean: Callable[[Tensor], Tensor], usual: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    if states.is_cpu and states.dtype == torch.float32:
        return lean(states)
    return usual(states)


def _norm(module: Any, states: Tensor) -> Any:
    return _Norm.apply(states, module.weight, module.variance_epsilon)


def _mlp(module: Any, states: Tensor) -> Any:
    return _GatedProjection.apply(module.gate_proj(states), module.up_proj(states), module.down_proj.weight)


class _Norm(torch.autograd.Function):
    """RMSNorm that keeps its input and one scale for each token, and recomputes the normalised states."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = states.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        states, weight, scale = ctx.saved_tensors
        normed = states * scale
        products = grad * normed
        # Normalising removes the part of the gradient that lies along the states themselves.
        along_states = (products @ weight)[..., None]
        grad_states = grad * weight
        grad_states.addcmul_(normed, along_states, value=-1 / len(weight))
        grad_states.mul_(scale)
        grad_weight = products.flatten(0, -2).sum(0)
        return grad_states, grad_weight, None


class _GatedProjection(torch.autograd.Function):
    """SwiGLU and the down projection. It keeps `gate` and `up`, and recomputes their product."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate, up, weight = ctx.saved_tensors
        activation = silu(gate)
        inner = activation * up
        grad_weight = grad.flatten(0, -2).T @ inner.flatten(0, -2)
        # Each step reuses the memory of a tensor that is no longer needed.
        grad_inner = torch.matmul(grad, weight, out=inner)
        grad_up = activation.mul_(grad_inner)
        grad_activation = grad_inner.mul_(up)
        grad_gate = torch.ops.aten.silu_backward(grad_activation, gate)
        return grad_gate, grad_up, grad_weight
