from typing import NamedTuple

import pytest
import torch

from arl_kernels.backends.plain import Backend
from tests.support.triton_on_cpu import pretend_card


class Target(NamedTuple):
    backend: str
    device: str


@pytest.fixture
def nan_buffers(monkeypatch):
    """Fills the large buffers with NaN, to expose a missed store."""

    def full_of_nan(_backend, shape, dtype, device):
        return torch.full(shape, torch.nan, dtype=dtype, device=device)

    monkeypatch.setattr(Backend, "empty", full_of_nan)
    torch.manual_seed(0)


@pytest.fixture(
    params=[
        pytest.param(("torch", "cpu", None), id="torch"),
        pytest.param(("cpu", "cpu", None), id="cpu"),
        # In Triton's interpreter. sm_90 loads aligned 16-bit inputs through TMA, and all others as sm_80 does.
        pytest.param(("triton", "cpu", 9), id="triton-sm90", marks=[pytest.mark.no_gpu, pytest.mark.heavy]),
        pytest.param(("triton", "cuda", None), id="triton-cuda", marks=pytest.mark.gpu),
        pytest.param(("torch", "cuda", None), id="torch-cuda", marks=pytest.mark.gpu),
    ]
)
def target(request, monkeypatch, nan_buffers):
    """Each backend on its device."""
    backend, device, major = request.param
    if major:
        pretend_card(major, monkeypatch.setattr)
    return Target(backend, device)
