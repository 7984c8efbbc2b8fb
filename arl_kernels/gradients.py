"""The head's gradients, as they add up over the chunks and are rounded."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from arl_kernels.records import Head

SCRATCH_SHARE = 8  # a scratch copy takes at most an eighth of the workspace's budget


@dataclass(slots=True, kw_only=True, eq=False)
class Gradients:
    """The sums over the chunks so far. One that nobody asked for is None, or has no parts."""

    head: Head
    dtype: torch.dtype  # of the finished hidden and weight gradients
    budget: int  # the workspace's, in bytes
    hidden: Tensor | None = None  # [N, H]
    weight: list[Tensor] = field(default_factory=list)  # [V, H] with its padding rows: whole, or as float32 halves
    bias: Tensor | None = None  # [V] float32
    started: bool = False  # whether `weight` holds values; the first chunk overwrites it, which saves zeroing it
    borrowed: bool = False  # whether `weight` is the caller's buffer

    def add_weight_to(self, buffer: Tensor) -> None:
        self.weight = [buffer]
        self.started = True
        self.borrowed = True

    def weight_rows(self, rows: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yield the pieces that hold these rows of the weight's gradient, each with its place among them."""
        first = 0
        for part in self.weight:
            start = max(rows.start, first)
            stop = min(rows.stop, first + len(part))
            if start < stop:
                yield slice(start - rows.start, stop - rows.start), part[start - first : stop - first]
            first += len(part)

    def finish(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the gradients of hidden, the weight and the bias. An op cannot return None, so some are empty.

        The weight's takes two places. The second is empty, unless `dtype` leaves the halves to be rounded later.
        """
        parts: list[Tensor | None] = [] if self.borrowed else [*self._finished_weight()]
        parts += [None] * (2 - len(parts))
        hidden, weight, second_half, bias = (self._or_empty(grad) for grad in (self.hidden, *parts, self.bias))
        return hidden, weight, second_half, bias

    def _finished_weight(self) -> list[Tensor]:
        written_rows = len(self.head.weight) if self.started else 0
        for _, unwritten in self.weight_rows(slice(written_rows, sum(map(len, self.weight)))):
            unwritten.zero_()
        if self.weight and self.weight[0].dtype != self.dtype:
            first_half, second_half = self.weight
            return [round_halves(first_half, second_half, self.dtype, self.budget)]
        return self.weight

    def _or_empty(self, grad: Tensor | None) -> Tensor:
        return self.head.weight.new_empty(0, dtype=torch.float32) if grad is None else grad


def halves_of(rows: int) -> tuple[int, int]:
    return rows - rows // 2, rows // 2


def scale_and_round(grad: Tensor, factor: Tensor | None, *, out: Tensor) -> Tensor:
    """Write a gradient times one float32 number to `out`, rounding once."""
    if factor is None:
        return out.copy_(grad)
    return torch.mul(grad, factor.reshape(1), out=out)  # with no dimension, CUDA would round it to 16 bits


def round_halves(
    first: Tensor, second: Tensor, dtype: torch.dtype, budget: int, factor: Tensor | None = None
) -> Tensor:
    """Round the float32 halves of a matrix to 16 bits, in the memory of the first. Both are used up.

    A separate result would raise the peak by half.
    """
    width = first.shape[1]
    result = first.view(dtype).view(-1, width)[: len(first) + len(second)]
    if factor is not None and first.is_cpu:  # torch.mul would take a float32 copy on the way
        first.mul_(factor)
        second.mul_(factor)
        factor = None

    # The leading rows overlap their own result, so they go through scratch.
    done = min(len(first), max(1, budget // SCRATCH_SHARE // (width * dtype.itemsize)))
    result[:done] = scale_and_round(first[:done], factor, out=torch.empty_like(result[:done]))
    # The memory of the rows that are done has room for as many more.
    while done < len(first):
        stop = min(2 * done, len(first))
        scale_and_round(first[done:stop], factor, out=result[done:stop])
        done = stop
    scale_and_round(second, factor, out=result[len(first) :])
    return result
