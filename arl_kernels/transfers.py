"""Moves a call's small tensors between the host and a GPU, with as few syncs as can be."""

import torch
from torch import Tensor


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Copies are queued on their device's stream, so only the last from each device waits."""
    last = {tensor.device: place for place, tensor in enumerate(tensors)}
    copies = []
    for place, tensor in enumerate(tensors):
        waits = not tensor.is_cuda or last[tensor.device] == place
        copies.append(tensor.to("cpu", non_blocking=not waits))
    return copies


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """CUDA stages pageable memory before it returns, so the host need not wait for the copy."""
    is_staged = device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_staged)
