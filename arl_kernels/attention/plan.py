"""Checks a forest once on the host, and keeps what each backend derives from it."""

from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]
Table = TypeVar("Table")

INTEGER_DTYPES = (torch.int32, torch.int64)
LARGEST_POSITION = 2**30  # so that a position plus a window fits the kernels' int32


class TreePlan:
    """A checked forest, from `plan_tree`. It serves every layer, dtype, head count and backend.

    It is no dataclass, since FSDP rebuilds each dataclass among a layer's inputs, which would lose the tables.
    """

    def __init__(self, *, ends: Integers, positions: Integers, window: int | None, device: torch.device) -> None:
        self.ends = ends  # [T]
        self.positions = positions  # [T] moved so that the lowest is 0
        self.window = window
        self.device = device
        self._tables: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.ends)

    def __repr__(self) -> str:
        return f"TreePlan(tokens={len(self)}, window={self.window}, device='{self.device}')"

    def table(self, build: Callable[..., Table], *sizes: Hashable) -> Table:
        """Return `build(plan, *sizes)`, which is computed on the first call only."""
        key = (build, *sizes)
        if key not in self._tables:
            with torch.inference_mode(False):  # or a later pass could not save the table for its backward
                self._tables[key] = build(self, *sizes)
        table: Table = self._tables[key]
        return table

    def upload(self, values: NDArray[np.integer]) -> Tensor:
        """Put a table on the plan's device as int32. From pinned memory, the copy does not make the host wait."""
        staged = torch.empty(values.shape, dtype=torch.int32, device="cpu", pin_memory=self.device.type == "cuda")
        staged.copy_(torch.from_numpy(values))
        return staged.to(self.device, non_blocking=True)


@torch._disable_dynamo  # as torch.compiler.disable, but it does not import the compiler along with this package
def plan_tree(
    ends: Tensor,
    *,
    positions: Tensor | None = None,
    window: int | None = None,
    device: torch.device | str | None = None,
) -> TreePlan:
    """Check a forest once for a whole pass. The plan stands in for `ends` in `tree_attention`.

    Args:
        ends: [T] int32 or int64. Token i attends to j when j <= i < ends[j]. Pass it on the host: reading it from a
            GPU waits for that GPU.
        positions: [T] int32 or int64, which the window counts in. By default, each token's depth in its tree.
        window: With it, token i attends to j only when also positions[i] - positions[j] < window.
        device: Where the queries will be. By default, where `ends` is.
    """
    host_ends = _on_host("ends", ends)
    _check_range(host_ends)
    depths = _depths(host_ends)
    _check_nesting(host_ends, depths)
    return TreePlan(
        ends=host_ends,
        positions=depths if positions is None else _checked_positions(positions, len(host_ends)),
        window=None if window is None else _checked_window(window),
        device=_with_index(ends.device if device is None else torch.device(device)),
    )


def _on_host(name: str, values: Tensor) -> Integers:
    """A copy, so that the caller may reuse its buffer."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} is a {type(values).__name__}, but must be a tensor.")
    if values.dtype not in INTEGER_DTYPES:
        raise ValueError(f"{name} is {values.dtype}, but must be int32 or int64.")
    if values.dim() != 1:
        raise ValueError(f"{name} is {tuple(values.shape)}, but must be [T], with one entry for each token.")
    if values.is_meta:
        raise ValueError(f"{name} is on the meta device, which holds no values. Pass it on the host.")
    host = values if values.is_cpu else values.cpu()
    return np.from_dlpack(host).astype(np.int64)  # unlike .numpy(), it also works under FakeTensorMode


def _check_range(ends: Integers) -> None:
    length = len(ends)
    outside = (ends <= np.arange(length)) | (ends > length)
    if outside.any():
        token = outside.argmax()
        raise ValueError(
            f"ends[{token}] is {ends[token]}, but must be from {token + 1} to {length}. "
            "It is one past the last token that attends to this one, and a token attends to itself."
        )


def _depths(ends: Integers) -> Integers:
    """How many earlier tokens each token attends to: all of them, but for those whose ranges have ended."""
    length = len(ends)
    ended = np.bincount(ends, minlength=length + 1).cumsum()
    return np.arange(length) - ended[:length]


def _check_nesting(ends: Integers, depths: Integers) -> None:
    """In a tree, a token's range lies within its parent's. The parent is the last earlier token one level up."""
    length = len(ends)
    ranks = depths * length + np.arange(length)  # they sort by depth, and then by place
    sorted_ranks = np.sort(ranks)
    children = np.flatnonzero(depths)
    parents = sorted_ranks[np.searchsorted(sorted_ranks, ranks[children] - length) - 1] % length
    crossing = ends[children] > ends[parents]
    if crossing.any():
        child = children[crossing.argmax()]
        parent = parents[crossing.argmax()]
        raise ValueError(
            f"ends is no tree: token {child} attends to token {parent}, but ends[{child}] is {ends[child]}, past "
            f"ends[{parent}], which is {ends[parent]}. List the tokens depth first, each with the end of its subtree."
        )


def _checked_positions(positions: Tensor, length: int) -> Integers:
    values = _on_host("positions", positions)
    if len(values) != length:
        raise ValueError(f"positions has {len(values)} entries, but ends has {length}. Pass one for each token.")
    if length == 0:
        return values
    spread = int(values.max()) - int(values.min())
    if spread >= LARGEST_POSITION:
        raise ValueError(f"positions has entries that lie {spread} apart, but they must lie less than 2**30 apart.")
    return values - values.min()


def _checked_window(window: int) -> int:
    if isinstance(window, bool) or not isinstance(window, Integral):
        raise TypeError(f"window is {window!r}, but must be an int, or None for no window.")
    if window < 1:
        raise ValueError(f"window is {window}, but must be at least 1, which is the token itself. For none, pass None.")
    return min(int(window), LARGEST_POSITION)


def _with_index(device: torch.device) -> torch.device:
    """The device as a tensor on it reports it."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
