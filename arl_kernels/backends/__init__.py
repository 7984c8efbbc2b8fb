"""The kernels behind each `backend` name, and the choice between them."""

import importlib.util
import os
import warnings
from functools import cache

import torch

from arl_kernels.backends import cpu
from arl_kernels.backends.plain import Backend

NAMES = ("auto", "triton", "cpu", "torch")

__all__ = ["NAMES", "Backend", "choose"]


def choose(name: str, device: torch.device) -> Backend:
    """Return the named backend, or raise if it cannot run on this device."""
    if name == "auto":
        name = _fastest(device.type)
    if name == "torch":
        return Backend()
    if name == "cpu":
        if device.type != "cpu":
            raise ValueError(f"backend is 'cpu', but the tensors are on {device}. Pass backend='auto'.")
        return cpu.CpuBackend(cpu.selected_build())
    return _triton_backend(device)


def _triton_backend(device: torch.device) -> Backend:
    """Triton is imported only here, so that the other backends work without it."""
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("backend is 'triton', but Triton is not installed. Run: pip install triton")
    from arl_kernels.backends.gpu import TritonBackend
    from arl_kernels.backends.gpu.library_gemm import LibraryGemmBackend

    forwards = {"triton": TritonBackend, "library": LibraryGemmBackend}
    forward = os.environ.get("ARL_GPU_FORWARD") or "triton"
    if forward not in forwards:
        raise RuntimeError(f"ARL_GPU_FORWARD is {forward!r}, but must be {' or '.join(forwards)}.")
    return forwards[forward](device)


@cache
def _fastest(device_type: str) -> str:
    """The backend that "auto" stands for. It is cached, so the warning comes once."""
    if device_type == "cpu":
        if cpu.LIBRARY.exists():
            return "cpu"
        reason = cpu.NOT_BUILT
    elif device_type != "cuda" or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        reason = "Its Triton kernels need an NVIDIA GPU of compute capability 8.0 or more."
    elif importlib.util.find_spec("triton") is None:
        reason = "Triton is not installed. Run: pip install triton"
    else:
        return "triton"
    warnings.warn(f"arl_kernels is using its slower torch backend. {reason}", stacklevel=2)
    return "torch"
