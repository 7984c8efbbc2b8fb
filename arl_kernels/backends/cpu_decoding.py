"""The CPU decoding kernels of csrc/decode.h, for the trainer's builtin engine.

They run in float32, give no gradients, and are no part of the public API.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from arl_kernels.backends import cpu
from arl_kernels.backends.structs import address, int64_fields, pointer_fields
from arl_kernels.sizes import round_up

FEW_ROWS = 64  # a library's GEMM first repacks the weight, which pays only with more rows than this
_MOST_LANES = 16  # floats in the widest build's vector


class _Linear(ctypes.Structure):
    _fields_ = (
        *pointer_fields("input", "weight", "bias", "out"),
        *int64_fields("rows", "width", "cols"),
    )


class _Attention(ctypes.Structure):
    _fields_ = (
        *pointer_fields("query", "keys", "values", "out", "slots", "bounds"),
        *int64_fields("paths", "heads", "kv_heads", "dim", "value_dim", "pitch"),
        ("scale", ctypes.c_float),
    )


def linear(build: int, layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """Apply the layer: with the C++ kernel to the few rows of a decoding step, and with torch to anything else."""
    weight = layer.weight
    bias = layer.bias
    cols, width = weight.shape
    rows = inputs.numel() // width
    has_few_rows = 0 < rows <= FEW_ROWS and inputs.shape[-1] == width
    is_float32 = inputs.dtype == weight.dtype == torch.float32
    if not (has_few_rows and is_float32):
        return torch.nn.functional.linear(inputs, weight, bias)

    inputs = inputs.contiguous()
    matrix = weight.contiguous()
    out = inputs.new_empty(*inputs.shape[:-1], cols)
    problem = _Linear(
        input=address(inputs),
        weight=address(matrix),
        bias=address(bias),
        out=address(out),
        rows=rows,
        width=width,
        cols=cols,
    )
    if not cpu._library().arl_linear(build, ctypes.byref(problem), torch.get_num_threads()):
        raise MemoryError
    return out


class Paths:
    """The sequences of a decoding step. Each is a path: its tokens' slots in a KV cache, which is read in place."""

    def __init__(self, paths: Sequence[array[int]]) -> None:
        lengths = [len(path) for path in paths]
        self._slots = array("i", b"".join(paths))
        self._bounds = array("i", accumulate(lengths, initial=0))
        self._pitch = round_up(max(lengths), _MOST_LANES)
        self._build = cpu.selected_build()

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Attend from each path's last token to the whole path.

        `query` is [paths, heads, dim], and `keys` and `values` are the cache, [slots, key-value heads, dim].
        """
        paths, heads, dim = query.shape
        _, kv_heads, value_dim = values.shape
        assert paths == len(self._bounds) - 1
        assert query.dtype == keys.dtype == values.dtype == torch.float32
        query = query.contiguous()
        keys = keys.contiguous()
        values = values.contiguous()
        out = query.new_empty(paths, heads, value_dim)
        slots_address, _ = self._slots.buffer_info()
        bounds_address, _ = self._bounds.buffer_info()
        problem = _Attention(
            query=address(query),
            keys=address(keys),
            values=address(values),
            out=address(out),
            slots=slots_address,
            bounds=bounds_address,
            paths=paths,
            heads=heads,
            kv_heads=kv_heads,
            dim=dim,
            value_dim=value_dim,
            pitch=self._pitch,
            scale=dim**-0.5 if scale is None else scale,
        )
        if not cpu._library().arl_attend(self._build, ctypes.byref(problem), torch.get_num_threads()):
            raise MemoryError
        return out
