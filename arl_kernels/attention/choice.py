"""Which backend a name stands for on a device."""

import importlib.util

import torch

NAMES = ("auto", "triton", "flex", "cpu")
AUTO = {"cpu": "cpu", "cuda": "flex"}  # by the device's type


def backend_for(device: torch.device | str, backend: str = "auto") -> str:
    """The backend that `tree_attention` runs on this device. Raises if a named one cannot run there."""
    device = torch.device(device)
    if backend not in NAMES:
        raise ValueError(f"backend is {backend!r}, but must be one of {', '.join(map(repr, NAMES))}.")
    if device.type not in AUTO:
        raise ValueError(f"No backend of tree_attention runs on {device}. Move the tensors to CUDA or to the CPU.")
    if backend == "auto":
        backend = AUTO[device.type]
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"backend is 'cpu', but the tensors are on {device}. Pass backend='auto'.")
    needs_triton = backend == "triton" or device.type == "cuda"
    if needs_triton and importlib.util.find_spec("triton") is None:
        raise RuntimeError(f"backend {backend!r} needs Triton, which is not installed. Run: pip install triton")
    if backend == "triton":
        from arl_kernels.backends import gpu

        gpu.describe(device)  # it raises where the kernels cannot run
    return backend
