"""Sets up the C allocator, so that each pass on a CPU reuses the pages of the pass before."""

import ctypes
import mmap
import os
import platform
import resource
from functools import cache
from pathlib import Path

# mallopt's parameters, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_NEVER = -1
_USUAL_MMAP_MAX = 65536


@cache
def keep_freed_memory() -> None:
    """By default glibc returns a pass's activations to the system, which then faults in and clears every page again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)  # as high as it would rise by itself
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    if _huge_pages_need_asking() and _address_space_is_free():
        _grow_heap_on_huge_pages(libc, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2)


def _huge_pages_need_asking() -> bool:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return setting.exists() and "[madvise]" in setting.read_text()


def _address_space_is_free() -> bool:
    """Whether memory that is never touched counts against no limit."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    is_strict = not overcommit.exists() or overcommit.read_text().strip() == "2"
    return not is_strict and all(limit == resource.RLIM_INFINITY for limit in limits)


def _grow_heap_on_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Later allocations come from this room, which takes no memory until they touch it."""
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_MMAP_MAX, 0)  # or the block would be a mapping of its own, and go when it is freed
    block = libc.malloc(ctypes.c_size_t(size))
    libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
    if block is not None:
        first_page = block // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
