"""How a job ends when it is told to, or when its launcher is gone."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_PR_SET_PDEATHSIG = 1
# What terminals, torchrun and the schedulers send.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

_requests: list[int] = []
_replaced: dict[int, Any] = {}  # the handlers from before `caught`
_forking = threading.local()


def requested_stop() -> int:
    """The signal that asked this run to save and end, or 0."""
    return _requests[0] if _requests else 0


def request_stop(number: int) -> None:
    _requests.append(number)


@contextmanager
def stop_requests() -> Iterator[None]:
    """Turn signals into requests to stop. A second Ctrl-C interrupts at once."""
    numbers: list[int] = []
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        numbers += STOP_SIGNALS
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # as under nohup
            numbers.remove(signal.SIGHUP)
    _requests.clear()
    try:
        with caught(numbers, _on_signal):
            yield
    finally:
        _requests.clear()


@contextmanager
def caught(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals, in this process alone.

    A forked child gets the old handlers back, or `Process.terminate` could not end it.
    """
    for number in numbers:
        _replaced[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        _restore_handlers()


def die_with_torchrun() -> None:
    """Have the kernel kill this rank if torchrun is killed. It would otherwise keep the run's lock and its GPU."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _on_signal(number: int, _frame: Any) -> None:
    if number == signal.SIGINT and number in _requests:
        raise KeyboardInterrupt
    if number == signal.SIGINT and os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError):
            os.write(2, b"\nThe run will finish this step and save. Press Ctrl-C again to stop without saving.\n")
    request_stop(number)


def _restore_handlers() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
    """Block the caught signals. One that reached the child before it has its own handlers would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _restore_handlers()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
