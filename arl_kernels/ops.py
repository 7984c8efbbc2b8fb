"""What the custom ops share. As ops, the calls hide their data-dependent shapes and loops from torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from arl_kernels.arguments import HeadCall


def define(name: str, schema: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Register a function of positional arguments as torch.ops.arl_kernels.NAME."""

    def register(function: Callable[..., Any]) -> CustomOpDef:
        def without_autocast(*args: Any) -> Any:
            with torch.autocast(args[0].device.type, enabled=False):
                return function(*args)

        return torch.library.custom_op(f"arl_kernels::{name}", without_autocast, mutates_args=(), schema=schema)

    return register


def refuse_second_derivative(name: str) -> None:
    """Call this in a backward pass. Autograd is on there only under create_graph, and would take ours for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot be differentiated with create_graph=True.")


def wanted_gradients(call: HeadCall) -> list[bool]:
    """Whether autograd may ask for the gradients of hidden, weight and bias."""
    if not torch.is_grad_enabled():
        return [False, False, False]
    return [leaf is not None and leaf.requires_grad for leaf in call.leaves]


def pad_with_none(grads: list[Tensor | None], num_inputs: int) -> tuple[Tensor | None, ...]:
    """Autograd wants a result for every input of an op. Only the leading ones have gradients."""
    padding = [None] * (num_inputs - len(grads))
    return *grads, *padding


def fake_gradients(call: HeadCall, wanted: list[bool], hidden_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Empty tensors like those that Schedule.finish returns, for tracing."""
    wants_hidden, wants_weight, wants_bias = wanted
    floats = call.inv_temperature.new_empty
    hidden = floats(call.hidden.shape, dtype=hidden_dtype) if wants_hidden else floats(0)
    weight = floats(call.weight.shape) if wants_weight else floats(0)
    bias = floats(call.weight.shape[0]) if wants_bias else floats(0)
    return hidden, weight, bias
