"""Tile shapes for the Triton kernels. A table, not run-time tuning, so that the same inputs give the same bits."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    """One for each kernel."""

    forward: Tile
    backward_queries: Tile
    backward_keys: Tile


# By the widest head that they serve.
_AMPERE = {  # within the 99 KiB of shared memory that its consumer cards have
    64: Tiles(Tile(128, 64, 4, 3), Tile(128, 32, 4, 3), Tile(32, 128, 8, 3)),
    128: Tiles(Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(32, 64, 4, 2)),
    256: Tiles(Tile(64, 32, 8, 2), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
}
_HOPPER = {
    64: Tiles(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
    128: Tiles(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(32, 64, 8, 2)),
}
_BLACKWELL = {
    64: Tiles(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
    128: Tiles(Tile(128, 128, 8, 2), Tile(128, 64, 8, 3), Tile(64, 128, 8, 2)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(32, 64, 8, 2)),
}
_FLOAT32 = {
    64: Tiles(Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)),
    128: Tiles(Tile(32, 32, 4, 1), Tile(32, 16, 4, 1), Tile(16, 32, 4, 1)),
    256: Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}
_BY_MAJOR = {9: _HOPPER, 10: _BLACKWELL}

WIDEST_HEAD = 256


def choose_tiles(major: int, dtype: torch.dtype, head_size: int) -> Tiles:
    """`major` is the compute capability's, and `head_size` the larger of the keys' and the values'."""
    table = _FLOAT32 if dtype == torch.float32 else _BY_MAJOR.get(major, _AMPERE)
    return table[min(widest for widest in table if widest >= head_size)]
