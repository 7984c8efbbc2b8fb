"""Compiles the FlexAttention backend, forward and backward, for a card that is not there.

It takes a card's name in tests/support/hardware.py and cases as DTYPE:HEAD_SIZE or DTYPE:HEAD_SIZE:WINDOW, and prints
each one's shared memory.
"""

import json
import sys
from contextlib import suppress
from types import SimpleNamespace

import torch
import triton
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from arl_kernels import plan_tree
from arl_kernels.attention import flex
from tests.support import hardware
from tests.support.fake_gpu import device
from tests.support.fake_gpu.memory import Memory
from tests.support.fake_gpu.operators import Operators


def stop_before_running(*_):
    raise InterruptedError


def compile_case(card, dtype, head_size, window=None):
    """Return the bytes of shared memory that each kernel needs."""
    shared = {}

    def record(kernel, *_, **__):
        kernel._precompile_worker()
        shared[kernel.fn.__name__] = max(result.kernel.shared for result in kernel.compile_results)

    CachingAutotuner.precompile = record
    with Operators(Memory(card.total_memory)):
        mask = flex.block_mask_of(plan_tree(torch.full((512,), 512), window=window, device="cuda"))
        states = [torch.empty(1, 512, heads, head_size, dtype=dtype, device="cuda") for heads in (4, 2, 2)]
    torch.compiler.reset()
    with suppress(InterruptedError):
        flex.attend_blocks(*(one.transpose(1, 2).requires_grad_() for one in states), mask, None)
    return shared


if __name__ == "__main__":
    chosen = getattr(hardware, sys.argv[1])
    device.replace_torch_cuda(chosen)
    target = GPUTarget("cuda", 10 * chosen.major + chosen.minor, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    torch._C._set_only_lift_cpu_tensors(True)
    FakeTensorMode.avoid_device_init = True
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._inductor.config.force_disable_caches = True
    torch._inductor.config.compile_threads = 1
    CompiledFxGraph.__call__ = stop_before_running
    for case in sys.argv[2:]:
        name, *sizes = case.split(":")
        print(json.dumps(compile_case(chosen, getattr(torch, name), *map(int, sizes))))
