"""Starts a sandbox's process, reads its output, and ends it with all that it started."""

import contextlib
import functools
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from arl_envs.sandbox.limits import Limits
from arl_envs.sandbox.usage import UsageMonitor

Process = subprocess.Popen[bytes]

_ELLIPSIS = "\n[...]\n"
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 2  # for the pipes to empty, once the process has ended
_READ_BYTES = 2**16


class SandboxError(RuntimeError):
    """The sandbox failed, rather than the command in it."""


def spawn(command: Sequence[str], stdin: int, variables: Mapping[str, str], pass_fds: Sequence[int] = ()) -> Process:
    """Start a command in a process group of its own, with only the given environment variables."""
    started = _spawning_thread(os.getpid()).submit(
        subprocess.Popen,
        command,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        env=variables,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    return started.result()


@functools.cache
def _spawning_thread(_pid: int) -> ThreadPoolExecutor:
    """A thread that lasts as long as this process, since a sandbox dies with the thread that started it."""
    return ThreadPoolExecutor(1, "sandbox")


def kill(process: Process) -> None:
    """End the process's whole group, and leave its pipes open to be read."""
    if process.returncode is None:  # until it is waited for, its id cannot be reused
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stop(process: Process) -> None:
    """End a process from `Sandbox.start`, with all that it started."""
    kill(process)
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe:
            pipe.close()


def receive(process: Process, size: int, seconds: float) -> bytes:
    """Up to `size` bytes of a started process's output. Empty if it ends, or stays silent that long."""
    assert process.stdout
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    if not poller.poll(seconds * 1000):
        return b""
    return process.stdout.read(size)


def shorten(text: str, length: int) -> str:
    """Keep both ends of a long text."""
    if len(text) <= length:
        return text
    half = length // 2
    return text[:half] + _ELLIPSIS + text[-half:]


def run_to_end(process: Process, limits: Limits, monitor: UsageMonitor) -> tuple[str, str, bool]:
    """Wait until the process exits or passes a limit. Returns its stdout, its stderr, and whether it timed out."""
    output = _Output(process, limits.output)
    deadline = time.monotonic() + limits.seconds
    timed_out = False
    while not _has_exited(process):
        timed_out = time.monotonic() > deadline
        if timed_out or monitor.check():
            break
        output.read()
    kill(process)

    deadline = time.monotonic() + _DRAIN_SECONDS
    while output.is_open and time.monotonic() <= deadline:
        output.read()
    return output.stdout.text(), output.stderr.text(), timed_out


def _has_exited(process: Process) -> bool:
    """Ask without reaping it, so that its group can still be killed."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


class _Buffer:
    """Keeps both ends of a stream, within a limit of bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._half = limit // 2
        self._data = bytearray()
        self._was_cut = False

    def append(self, chunk: bytes) -> None:
        self._data += chunk
        if len(self._data) > self._limit:
            del self._data[self._half : -self._half]
            self._was_cut = True

    def text(self) -> str:
        data = self._data
        if self._was_cut:
            data = data[: self._half] + _ELLIPSIS.encode() + data[self._half :]
        return data.decode(errors="replace")


class _Output:
    """Reads a process's stdout and stderr together, so that neither pipe fills up and blocks it."""

    def __init__(self, process: Process, limit: int) -> None:
        assert process.stdout
        assert process.stderr
        self.stdout = _Buffer(limit)
        self.stderr = _Buffer(limit)
        self._open_pipes = {process.stdout.fileno(): self.stdout, process.stderr.fileno(): self.stderr}
        self._poller = select.poll()
        for pipe in self._open_pipes:
            self._poller.register(pipe, select.POLLIN)

    @property
    def is_open(self) -> bool:
        return bool(self._open_pipes)

    def read(self) -> None:
        """Wait briefly, and take what has arrived."""
        # With both pipes closed, the process is most likely about to exit.
        milliseconds = 1000 * _POLL_SECONDS if self.is_open else 1
        for pipe, _ in self._poller.poll(milliseconds):
            chunk = os.read(pipe, _READ_BYTES)
            if chunk:
                self._open_pipes[pipe].append(chunk)
            else:
                self._poller.unregister(pipe)
                del self._open_pipes[pipe]
