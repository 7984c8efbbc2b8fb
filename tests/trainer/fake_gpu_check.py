"""The fake card's own checks can fail."""

import pytest
import torch
import torch.distributed as dist

from arl_kernels.backends.gpu.head import row_pass
from arl_trainer.learner.offload import Parked
from tests.support.fake_gpu import device
from tests.support.fake_gpu.operators import WrongDeviceError
from tests.support.hardware import GIB, H100

if __name__ == "__main__":
    memory, _ = device.install(H100)
    weight = torch.ones(GIB, device="cuda", requires_grad=True)
    (2 * weight).sum().backward()
    assert (memory.used // GIB, memory.peak // GIB) == (8, 8)
    assert torch.arange(5, device="cuda").cumsum(0).tolist() == [0, 1, 3, 6, 10]

    with pytest.raises(WrongDeviceError):
        weight[:4] + torch.ones(4)
    with pytest.raises(WrongDeviceError):
        torch.ones(4)[torch.arange(2, device="cuda")]
    with pytest.raises(WrongDeviceError):
        dist.all_reduce(torch.ones(4))
    with pytest.raises(WrongDeviceError):
        row_pass[(1,)](torch.ones(4))

    parked = Parked([], [weight.grad])
    assert memory.used // GIB == 4
    with pytest.raises(RuntimeError, match="offloaded"):
        weight.grad.zero_()
    parked.restore()
    with pytest.raises(torch.OutOfMemoryError):
        weight.repeat(18)
    print("checked")
