"""Helpers for the ctypes structures that mirror those of csrc/. A structure lists its fields in the C order."""

import ctypes
from typing import Any

from torch import Tensor


def pointer_fields(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_void_p) for name in names]


def int64_fields(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


def address(tensor: Tensor | None) -> int | None:
    """The value of a pointer field, where None is null. The caller keeps the tensor alive until the call returns."""
    return None if tensor is None else tensor.data_ptr()
