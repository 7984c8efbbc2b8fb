"""Rounds sizes to whole tiles."""


def ceil_div(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return (size + tile - 1) // tile


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
