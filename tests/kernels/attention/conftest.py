import pytest

from tests.kernels.conftest import Target
from tests.support.triton_on_cpu import pretend_card

INTERPRETED = [pytest.mark.no_gpu, pytest.mark.heavy]


@pytest.fixture(
    params=[
        pytest.param(("cpu", "cpu"), id="cpu"),
        pytest.param(("triton", "cpu"), id="triton-sm90", marks=INTERPRETED),
        pytest.param(("triton", "cuda"), id="triton-cuda", marks=pytest.mark.gpu),
        pytest.param(("flex", "cuda"), id="flex-cuda", marks=pytest.mark.gpu),
    ]
)
def target(request, monkeypatch):
    """Each backend that has a backward pass, on its device."""
    if request.param == ("triton", "cpu"):
        pretend_card(9, monkeypatch.setattr)
    return Target(*request.param)
