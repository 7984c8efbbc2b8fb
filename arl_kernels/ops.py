"""What the custom ops share. As ops, the calls hide their data-dependent shapes and loops from torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from arl_kernels.arguments import HeadCall
from arl_kernels.gradients import halves_of


def define(name: str, schema: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Register a function of positional arguments as torch.ops.arl_kernels.NAME."""

    def register(function: Callable[..., Any]) -> CustomOpDef:
        def run(*args: Any) -> Any:
            with without_autocast(args[0].device):
                return function(*args)

        return torch.library.custom_op(f"arl_kernels::{name}", run, mutates_args=(), schema=schema)

    return register


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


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


def fake_gradients(call: HeadCall, wanted: list[bool], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Empty tensors like those that Gradients.finish returns, for tracing."""
    wants_hidden, wants_weight, wants_bias = wanted
    vocab, width = call.weight.shape
    hidden = call.hidden.new_empty(call.hidden.shape, dtype=dtype) if wants_hidden else call.new_floats(0)
    bias = call.new_floats(vocab if wants_bias else 0)
    if not wants_weight:
        return hidden, call.new_floats(0), call.new_floats(0), bias
    if dtype == call.weight.dtype:
        return hidden, call.weight.new_empty(vocab, width), call.new_floats(0), bias
    first_half, second_half = (call.new_floats(rows, width) for rows in halves_of(vocab))
    return hidden, first_half, second_half, bias
