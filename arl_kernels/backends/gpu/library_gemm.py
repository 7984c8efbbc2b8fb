"""The other GPU forward: a library GEMM for each slice of the vocabulary, then the row pass in csrc/row_pass.cuh."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from arl_kernels.backends.gpu import TritonBackend
from arl_kernels.backends.structs import address, int64_fields, pointer_fields
from arl_kernels.records import Chunk, Head
from arl_kernels.sizes import ceil_div, round_up

LIBRARY = Path(__file__).parents[2] / "libarl_cuda.so"
SLICES = 16  # a float32 slice then takes an eighth of a bf16 workspace, which the budget allows for
SLICE_MULTIPLE = 256  # of its columns


class _Slice(ctypes.Structure):
    """Mirrors Slice in csrc/row_pass.cuh."""

    _fields_ = (
        *pointer_fields("products", "bias", "labels", "ref", "inv_temperature", "workspace", "partial"),
        *int64_fields("rows", "columns", "first_column", "products_pitch", "workspace_pitch"),
        ("logit_scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
        ("workspace_is_bf16", ctypes.c_bool),
    )


@cache
def _library() -> ctypes.CDLL:
    if not LIBRARY.exists():
        raise RuntimeError("The CUDA row pass was not built. Put nvcc 12.8 or later on PATH, and install again.")
    library = ctypes.CDLL(str(LIBRARY))
    library.arl_row_pass.argtypes = [ctypes.POINTER(_Slice), ctypes.c_int, ctypes.c_void_p]
    library.arl_row_pass.restype = ctypes.c_char_p
    return library


class LibraryGemmBackend(TritonBackend):
    """The overflow guard's second sweep stays with Triton, which can skip it without a host sync."""

    def rows_within(self, budget: int, weight: Tensor, *, kept: bool) -> int:
        return super().rows_within(budget, weight, kept=True)  # a slice takes the room of a kept workspace's scratch

    def sweep(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None) -> Tensor:
        rows = len(ref)
        vocab = len(head.weight)
        width = round_up(ceil_div(vocab, SLICES), SLICE_MULTIPLE)
        partials = ref.new_empty(ceil_div(vocab, width), 3, rows)
        products = ref.new_empty(rows, width)
        stream = torch.cuda.current_stream(ref.device).cuda_stream if ref.is_cuda else None
        for partial, first in zip(partials, range(0, vocab, width), strict=True):
            weight = head.weight[first : first + width]
            _multiply(chunk.hidden, weight.T, out=products[:, : len(weight)])
            bias = None if head.bias is None else head.bias[first:]
            cells = None if workspace is None else workspace[:, first:]
            piece = _Slice(
                products=address(products),
                bias=address(bias),
                labels=address(chunk.labels),
                ref=address(ref),
                inv_temperature=address(chunk.inv_temperature),
                workspace=address(cells),
                partial=address(partial),
                rows=rows,
                columns=len(weight),
                first_column=first,
                products_pitch=width,
                workspace_pitch=0 if cells is None else cells.stride(0),
                logit_scale=head.logit_scale,
                softcap=head.softcap or 0.0,
                workspace_is_bf16=head.workspace_dtype == torch.bfloat16,
            )
            with self._current():
                failure = _library().arl_row_pass(piece, ref.device.index or 0, stream)
            if failure:
                raise RuntimeError(f"The CUDA row pass failed: {failure.decode()}. It runs on sm_90 and sm_100.")
        return partials

    def guard(self, head: Head, chunk: Chunk, top: Tensor, workspace: Tensor | None, partials: Tensor) -> Tensor:
        """Triton's tiles are not this sweep's slices, so a moved row gets its merged sums in the first slice."""
        tile, _ = self._tile(head)
        again = partials.new_empty(ceil_div(len(head.weight), tile.columns), *partials.shape[1:])
        ref = super().guard(head, chunk, top, workspace, again)
        first_ref, _target = chunk.label_logits
        moved = ref != first_ref
        partials.masked_fill_(moved, 0)
        partials[0] = torch.where(moved, self.merge(again), partials[0])
        return ref


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """Write the product in float32, whatever the operands' dtype."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.mm(left, right, out_dtype=torch.float32, out=out)
    else:
        torch.mm(left.float(), right.float(), out=out)
