"""Time and peak memory. A GPU is timed with CUDA events, and a CPU with the process's CPU time on one thread."""

import ctypes
import gc
import random
import re
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from arl_kernels.backends.cpu import release_spares
from benchmarks.problem import DEVICE

REPEATS = 7
MIB = 2**20


def seconds(function):
    if DEVICE == "cpu":
        began = time.process_time()
        function()
        return time.process_time() - began
    start = torch.cuda.Event(enable_timing=True)
    stop = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    function()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def interleaved(functions, repeats=REPEATS):
    """Time each function several times. The order is shuffled, so that load and a used heap affect all alike."""
    shuffler = random.Random(0)
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name in shuffler.sample(list(functions), len(functions)):
            times[name].append(seconds(functions[name]))
    return times


def peak_bytes(function):
    """The most memory in use during a call, above what was in use before it. On a CPU, the resident set."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    return host_peak_bytes(function)


def host_peak_bytes(function):
    peaks = []
    with peak_above(peaks):
        function()
    return peaks[0]


@contextmanager
def peak_above(peaks):
    """Appends how far the resident set rose within the block."""
    release_spares()  # or the loss would reuse memory that counts as in use before
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak()
    before = status_bytes("VmRSS")
    yield
    peaks.append(status_bytes("VmHWM") - before)


def reset_peak():
    """Have Linux start the resident set's high-water mark again."""
    Path("/proc/self/clear_refs").write_text("5")


def status_bytes(key, process="self"):
    status = Path(f"/proc/{process}/status").read_text()
    match = re.search(rf"{key}:\s*(\d+)", status)
    if match is None:
        raise ProcessLookupError(f"Process {process} has no {key}, so it has exited.")
    kibibytes = match[1]
    return 1024 * int(kibibytes)
