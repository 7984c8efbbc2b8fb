"""The CPU backend's own flash attention: csrc/tree.h, called through ctypes."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arl_kernels.attention.layout import with_dense_heads
from arl_kernels.attention.plan import LARGEST_POSITION, TreePlan
from arl_kernels.backends import cpu, cpu_layers
from arl_kernels.backends.structs import int64_fields, pointer_fields
from arl_kernels.ops import refuse_second_derivative
from arl_kernels.sizes import round_up

LIBRARY = cpu.LIBRARY.with_name("libarl_cpu_tree.so")
_BLOCK = 64  # kBlock
_STATES = ("query", "key", "value", "out", "grad_out", "grad_query", "grad_key", "grad_value")


class _States(ctypes.Structure):
    _fields_ = (*pointer_fields("data"), *int64_fields("token_stride", "head_stride", "dim"))


class _Tree(ctypes.Structure):
    _fields_ = (
        *((name, _States) for name in _STATES),
        *pointer_fields("softmax", "ends", "reach", "positions", "block_ends", "block_reach"),
        *int64_fields("tokens", "kv_heads", "group"),
        ("scale", ctypes.c_float),
    )


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY))
    for function in (library.arl_tree_forward, library.arl_tree_backward):
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
        function.restype = ctypes.c_bool
    return library


def faster_kernels(dtype: torch.dtype) -> int | None:
    """The address of the selected build's kernels, if it has them for this dtype, and they beat torch's here."""
    if not all(library.exists() for library in (cpu.LIBRARY, cpu_layers.LIBRARY, LIBRARY)):
        return None
    build = cpu_layers.selected_build_name()
    return cpu_layers.table_in(_library(), build, dtype) if cpu_layers.beats_torchs_gemm(build) else None


def has_own_memory(states: Tensor) -> bool:
    """A subclass may have none to point to, as a fake tensor, or the result of a functional collective."""
    return type(states) in (Tensor, torch.nn.Parameter)


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float, kernels: int
    ) -> Tensor:
        tokens, heads, _ = query.shape
        _, kv_heads, value_size = value.shape
        out = query.new_empty(tokens, heads, value_size)
        rows = round_up(tokens * heads // kv_heads, _BLOCK)
        softmax = query.new_empty(kv_heads, 2 * rows, dtype=torch.float32)
        ctx.settings = plan, scale, kernels
        _run(_library().arl_tree_forward, [query, key, value, out], softmax, *ctx.settings)
        ctx.save_for_backward(query, key, value, out, softmax)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tree_attention")
        *saved, softmax = ctx.saved_tensors
        if not has_own_memory(grad):
            grad = saved[0].new_empty(grad.shape).copy_(grad)
        states = [with_dense_heads(one) for one in (*saved, grad)]  # a saved-tensor hook may change the strides
        grads = [one.new_empty(one.shape) for one in saved[:3]]
        _run(_library().arl_tree_backward, states + grads, softmax.contiguous(), *ctx.settings)
        return *grads, None, None, None


def _run(function: Any, states: list[Tensor], softmax: Tensor, plan: TreePlan, scale: float, kernels: int) -> None:
    """`states` are in the order of _STATES."""
    query, key, *_ = states
    described = (_States(one.data_ptr(), one.stride(0), one.stride(1), one.shape[2]) for one in states)
    problem = _Tree(
        *described,
        softmax=softmax.data_ptr(),
        **{name: values.ctypes.data for name, values in plan.table(_visibility).items()},
        tokens=len(plan),
        kv_heads=key.shape[1],
        group=query.shape[1] // key.shape[1],
        scale=scale,
    )
    if not function(kernels, ctypes.byref(problem), torch.get_num_threads()):
        raise MemoryError("tree_attention ran out of memory. Pass fewer tokens at a time.")


def _visibility(plan: TreePlan) -> dict[str, NDArray[np.int32]]:
    """The fields of Tree that say which keys a token sees."""
    by_token = np.zeros((3, round_up(len(plan), _BLOCK)), dtype=np.int32)
    by_token[:, : len(plan)] = plan.ends, plan.positions + (plan.window or LARGEST_POSITION), plan.positions
    ends, reach, positions = by_token
    block_ends, block_reach = by_token[:2].reshape(2, -1, _BLOCK).max(2)
    return {"ends": ends, "reach": reach, "positions": positions, "block_ends": block_ends, "block_reach": block_reach}
