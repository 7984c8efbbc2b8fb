"""Tile shapes for the forward GEMM. A table, not run-time tuning, so that the same inputs give the same bits."""

from typing import NamedTuple

import torch
import triton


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


def choose_tile(major: int, dtype: torch.dtype, *, tma: bool, plain: bool) -> Tile:
    """`major` is the compute capability's, and `plain` means no bias and no cap."""
    if dtype == torch.float32:
        return _FLOAT32
    if not tma:
        return _SMALL
    # The wide tile spills registers in every other case.
    release = ".".join(triton.__version__.split(".")[:2])
    if major == 9:
        return _WIDE if release in ("3.6", "3.7") else _NARROW
    return _WIDE if plain and release == "3.7" else _NARROW
