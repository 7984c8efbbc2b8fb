"""What the custom ops share. They hide compaction and chunk planning from torch.compile."""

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
    """For a backward pass, in which autograd is on only under create_graph. Our gradients are constants to it."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot be differentiated with create_graph=True.")


def wanted_gradients(call: HeadCall) -> list[bool]:
    """Whether autograd may ask for the gradients of hidden, weight and bias."""
    leaves = call.hidden, call.weight, call.bias
    return [torch.is_grad_enabled() and leaf is not None and leaf.requires_grad for leaf in leaves]


def fake_gradients(call: HeadCall, wanted: list[bool], hidden_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The shapes that Schedule.finish returns."""
    floats = call.inv_temperature.new_empty
    return (
        floats(call.hidden.shape, dtype=hidden_dtype) if wanted[0] else floats(0),
        floats(call.weight.shape if wanted[1] else 0),
        floats(call.weight.shape[0] if wanted[2] else 0),
    )
