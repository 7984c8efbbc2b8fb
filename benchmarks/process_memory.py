"""The peak memory of work that spans several processes."""

import threading
from contextlib import contextmanager, suppress

import psutil

from benchmarks.meters import MIB, reset_peak, status_bytes

SAMPLE_SECONDS = 0.2


@contextmanager
def family_peak(*, with_this_process):
    """Yields a table's cell, which ends as the sum of each process's peak resident set.

    A child's high-water mark is gone once it exits, so a thread reads them as they run.
    """
    cell = {}
    peaks = {}
    done = threading.Event()

    def sample():
        for child in psutil.Process().children(recursive=True):
            with suppress(ProcessLookupError, FileNotFoundError):
                peaks[child.pid] = status_bytes("VmHWM", child.pid)

    def keep_sampling():
        while not done.wait(SAMPLE_SECONDS):
            sample()

    reset_peak()
    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        yield cell
    finally:
        done.set()
        sampler.join()
    sample()
    own = status_bytes("VmHWM") if with_this_process else 0
    cell["peak MiB"] = (own + sum(peaks.values())) / MIB
