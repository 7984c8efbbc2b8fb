"""Brings [T, heads, head size] tensors into the forms that kernels take."""

import torch
from torch import Tensor


def with_dense_heads(states: Tensor) -> Tensor:
    """The kernels follow any stride between tokens and between heads, but none within a head."""
    return states if states.stride(2) == 1 else states.clone(memory_format=torch.contiguous_format)


def batched(states: Tensor) -> Tensor:
    """A view as torch's attention takes it: [1, heads, T, head size]."""
    return states[None].transpose(1, 2)


def unbatched(states: Tensor) -> Tensor:
    return states.transpose(1, 2).squeeze(0)
