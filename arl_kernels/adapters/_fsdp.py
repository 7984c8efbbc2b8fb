"""Guards against what FSDP2 would get wrong without an error."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial


def whole_weight(weight: Tensor) -> Tensor:
    """Return a sharded or host-gathered parameter whole, with its gradient averaged over the ranks.

    A plain `full_tensor()` assumes that every rank has the same gradient, and keeps a slice of its own.
    """
    if isinstance(weight, DTensor):
        weight = weight.full_tensor()
    gather = _gather_node(weight)
    if gather is not None and gather.grad_placements is None:
        gather.grad_placements = (Partial("avg"),) * gather.dtensor_spec.mesh.ndim
    return weight


def _gather_node(weight: Tensor) -> Any:
    """The autograd node of the `full_tensor()` call that made this tensor, or None."""
    node = weight.grad_fn
    while node is not None and node.name().startswith("ToCopy"):  # the host moved or cast it afterwards
        node, _ = node.next_functions[0]
    if node is not None and "ToTorchTensor" in node.name():
        return node
    return None


def require_float32(result: Tensor) -> None:
    if result.dtype != torch.float32:
        raise TypeError(f"A wrapper rounded the head's results to {result.dtype}. Unset FSDP's output_dtype.")
