"""Has the C allocator keep freed memory, so that each pass on a CPU reuses the pages of the pass before."""

import ctypes
import platform

# mallopt's parameters, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_NEVER = -1


def keep_freed_memory() -> None:
    """By default glibc returns a pass's activations to the system, which then faults in and clears every page again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # as high as it would rise by itself
        mallopt(_TRIM_THRESHOLD, _NEVER)
