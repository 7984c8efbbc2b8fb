"""The C++ backend: csrc/head.cpp, called through ctypes."""

import ctypes
import os
import platform
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from arl_kernels.backends.plain import Backend
from arl_kernels.backends.spare import Spare
from arl_kernels.backends.structs import address, int64_fields, pointer_fields
from arl_kernels.gradients import Gradients
from arl_kernels.records import Chunk, Head, RowGradients, RowPass
from arl_kernels.sizes import round_up

LIBRARY = Path(__file__).parents[1] / "libarl_cpu.so"
NOT_BUILT = "Its C++ library was not built. Install a C++17 compiler, then install arl-trainer again."
BUILDS = ("avx512_bf16", "avx512", "avx2", "portable")  # fastest first

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # the library knows each by its index
_OUT_OF_MEMORY = "arl_kernels ran out of memory. Pass a smaller workspace_bytes."
_ROW_ALIGN = 64
_PITCH_SKEW = 32  # keeps the workspace's pitch off a power of two, where every column would fall in one cache set


class _Problem(ctypes.Structure):
    """Mirrors Problem in csrc/head.h."""

    _fields_ = (
        *pointer_fields("hidden", "weight", "bias", "labels", "ref", "inv_temperature", "workspace", "sums"),
        *int64_fields("rows", "width", "vocab", "pitch", "workspace_pitch"),
        ("logit_scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
        ("dtype", ctypes.c_int32),
    )


class _Backward(ctypes.Structure):
    """Mirrors Backward in csrc/head.h."""

    _fields_ = (
        *pointer_fields("scaled_hidden", "weight", "workspace", "labels", "scale", *RowPass._fields),
        *pointer_fields("grad_hidden", "grad_weight", "grad_weight_rest", "grad_bias"),
        *int64_fields("rows", "width", "vocab", "pitch", "workspace_pitch", "split"),
        ("dtype", ctypes.c_int32),
        ("hidden_dtype", ctypes.c_int32),
        ("grad_weight_dtype", ctypes.c_int32),
        ("adds", ctypes.c_bool),
    )


@cache
def _library() -> ctypes.CDLL:
    if not LIBRARY.exists():
        raise RuntimeError(f"The 'cpu' backend of arl_kernels cannot run. {NOT_BUILT}")
    library = ctypes.CDLL(str(LIBRARY))
    library.arl_build.argtypes = [ctypes.c_char_p]
    library.arl_build.restype = ctypes.c_void_p
    library.arl_head_forward.argtypes = [ctypes.c_void_p, ctypes.POINTER(_Problem), ctypes.c_int]
    library.arl_head_forward.restype = ctypes.c_bool
    library.arl_head_backward.argtypes = [ctypes.c_void_p, ctypes.POINTER(_Backward), ctypes.c_int]
    library.arl_head_backward.restype = ctypes.c_bool
    for advise in (library.arl_prefer_huge_pages, library.arl_offer_pages):
        advise.argtypes = [ctypes.c_void_p, ctypes.c_int64]
        advise.restype = None
    return library


def runnable_builds() -> dict[str, int]:
    """The address of each build that this CPU can run, fastest first."""
    builds = {name: _library().arl_build(name.encode()) for name in BUILDS}
    return {name: build for name, build in builds.items() if build is not None}


def selected_build() -> int:
    """The address of the build that ARL_CPU_BUILD names, or else of the fastest."""
    builds = runnable_builds()
    name = os.environ.get("ARL_CPU_BUILD") or next(iter(builds))
    if name not in builds:
        raise RuntimeError(f"ARL_CPU_BUILD is {name!r}, but this CPU can run only: {', '.join(builds)}.")
    return builds[name]


def _workspace_pitch(rows: int) -> int:
    return round_up(rows, _ROW_ALIGN) + _PITCH_SKEW


def _offer_pages(buffer: Tensor) -> None:
    _library().arl_offer_pages(buffer.data_ptr(), buffer.nbytes)


_spare_workspace = Spare(_offer_pages, exact=False)
_spare_gradient = Spare(_offer_pages, exact=True)  # a gradient lives long, and must not pin a larger buffer


def release_spares() -> None:
    """Free the workspace and the weight's gradient that are held for the next call."""
    _spare_workspace.release()
    _spare_gradient.release()


def library_gemms_win(dtype: torch.dtype) -> bool:
    """Whether torch's GEMMs have instructions that the C++ ones lack: AMX, or those of another architecture."""
    if platform.machine() != "x86_64":
        return True
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


class CpuBackend(Backend):
    """Runs the three GEMMs in C++. Its workspace is transposed, with one line for each column of the logits."""

    def __init__(self, build: int) -> None:
        self._build = build

    def __str__(self) -> str:
        names = {build: name for name, build in runnable_builds().items()}
        return f"the C++ kernel ({names.get(self._build, 'custom')})"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = super().empty(shape, dtype, device)
        _library().arl_prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
        return buffer

    def new_workspace(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _spare_workspace.take((size,), dtype, partial(self.empty, device=device))

    def new_gradient(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return _spare_gradient.take(shape, dtype, partial(self.empty, device=device))

    def workspace_shape(self, head: Head, rows: int) -> tuple[int, int, int]:
        return len(head.weight), rows, _workspace_pitch(rows)

    def workspace_view(self, head: Head, rows: int, storage: Tensor) -> Tensor:
        return super().workspace_view(head, rows, storage).T

    def sweep(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None) -> Tensor:
        rows, width = chunk.hidden.shape
        padded_rows = round_up(rows, _ROW_ALIGN)
        padding = (0, padded_rows - rows)
        labels = pad(chunk.labels, padding)
        ref = pad(ref, padding)
        inv_temperature = pad(chunk.inv_temperature, padding)
        sums = ref.new_empty(3, padded_rows)
        problem = _Problem(
            hidden=address(chunk.hidden),
            weight=address(head.weight),
            bias=address(head.bias),
            labels=address(labels),
            ref=address(ref),
            inv_temperature=address(inv_temperature),
            workspace=address(workspace),
            sums=address(sums),
            rows=rows,
            width=width,
            vocab=len(head.weight),
            pitch=padded_rows,
            workspace_pitch=_workspace_pitch(rows),
            logit_scale=head.logit_scale,
            softcap=head.softcap or 0.0,
            dtype=_DTYPES.index(head.weight.dtype),
        )
        if not _library().arl_head_forward(self._build, problem, torch.get_num_threads()):
            raise MemoryError(_OUT_OF_MEMORY)
        return sums[None, :, :rows]

    def backward_gemms(
        self, head: Head, chunk: Chunk, workspace: Tensor, plan: RowGradients, into: Gradients, *, kept: bool
    ) -> Tensor | None:
        if len(head.weight) == 0 or library_gemms_win(head.weight.dtype):
            return super().backward_gemms(head, chunk, workspace, plan, into, kept=kept)
        rows, width = chunk.hidden.shape
        padded_rows = round_up(rows, _ROW_ALIGN)
        per_row: dict[str, Tensor | None] = {"labels": chunk.labels, "scale": plan.scale}
        if plan.row_pass is not None:
            per_row |= plan.row_pass._asdict()
        padded = {name: pad(values, (0, padded_rows - rows)) for name, values in per_row.items() if values is not None}
        grad_hidden = None if into.hidden is None else plan.scale.new_empty(rows, width)
        first_part = into.weight[0] if into.weight else None
        problem = _Backward(
            scaled_hidden=address(plan.scaled_hidden),
            weight=address(head.weight),
            workspace=address(workspace),
            **{name: address(values) for name, values in padded.items()},
            grad_hidden=address(grad_hidden),
            grad_weight=address(first_part),
            grad_weight_rest=address(into.weight[-1] if into.weight else None),
            grad_bias=address(into.bias),
            rows=rows,
            width=width,
            vocab=len(head.weight),
            pitch=padded_rows,
            workspace_pitch=_workspace_pitch(rows),
            split=0 if first_part is None else len(first_part),
            dtype=_DTYPES.index(head.weight.dtype),
            hidden_dtype=_DTYPES.index(plan.scaled_hidden.dtype),
            grad_weight_dtype=0 if first_part is None else _DTYPES.index(first_part.dtype),
            adds=into.started,
        )
        if not _library().arl_head_backward(self._build, problem, torch.get_num_threads()):
            raise MemoryError(_OUT_OF_MEMORY)
        return grad_hidden
