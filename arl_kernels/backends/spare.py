"""Reuses a large host buffer. torch has no caching allocator on a CPU, and fresh pages can cost as much as a GEMM."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

SMALLEST_BYTES = 16 << 20  # malloc reuses smaller buffers itself


class Spare:
    """Holds the last buffer that its users have dropped, for the next one to take."""

    def __init__(self, on_return: Callable[[Tensor], None], *, exact: bool) -> None:
        self._on_return = on_return
        self._exact = exact  # or else a larger buffer will do
        self._held: deque[Tensor] = deque(maxlen=1)

    def take(
        self, shape: tuple[int, ...], dtype: torch.dtype, allocate: Callable[[tuple[int, ...], torch.dtype], Tensor]
    ) -> Tensor:
        """An uninitialised tensor, whose memory comes back once nothing refers to it."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_BYTES:
            return allocate(shape, dtype)
        buffer = self._pop_if_it_fits(size)
        if buffer is None:
            buffer = allocate((size,), torch.uint8)
        loan = (ctypes.c_byte * size).from_address(buffer.data_ptr())  # the tensor's storage keeps this alive
        weakref.finalize(loan, self._take_back, buffer).atexit = False
        return torch.frombuffer(loan, dtype=dtype).view(shape)

    def release(self) -> None:
        self._held.clear()

    def _pop_if_it_fits(self, size: int) -> Tensor | None:
        """One that does not fit is freed, so that it does not add to the peak."""
        try:
            buffer = self._held.pop()  # atomic, so no two threads get it
        except IndexError:
            return None
        fits = len(buffer) == size if self._exact else len(buffer) >= size
        return buffer if fits else None

    def _take_back(self, buffer: Tensor) -> None:
        self._on_return(buffer)
        self._held.append(buffer)
