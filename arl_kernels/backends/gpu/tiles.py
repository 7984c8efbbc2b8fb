"""Tile shapes for the forward GEMM. A table, not run-time tuning, so that the same inputs give the same bits."""

from typing import NamedTuple

import torch
import triton
from torch.torch_version import TorchVersion


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # given where ptxas would spill to make room for a second program, which never runs


_FLOAT32 = Tile(64, 64, 16, 8, 2)  # exact float32 products do not use the tensor cores
_SMALL = Tile(128, 128, 32, 8, 4)
_NARROW = Tile(128, 128, 64, 8, 4, registers=255)
_WIDE = Tile(128, 256, 64, 8, 3)

_HOPPER = 9


def choose_tile(major: int, dtype: torch.dtype, *, tma: bool, plain: bool) -> Tile:
    """`major` is the compute capability's, and `plain` means no bias and no cap."""
    if dtype == torch.float32:
        return _FLOAT32
    if not tma:
        return _SMALL
    return _WIDE if _wide_tile_fits(major, plain) else _NARROW


def _wide_tile_fits(major: int, plain: bool) -> bool:
    """In every other case, the code that Triton generates for it spills registers."""
    version = TorchVersion(triton.__version__)  # torch's own copy of `packaging`, so the kernels need nothing more
    if major == _HOPPER:
        return "3.6" <= version < "3.8"
    return plain and "3.7" <= version < "3.8"
