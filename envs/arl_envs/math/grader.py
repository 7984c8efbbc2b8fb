"""Grades answers. The expressions in them are compared inside the sandbox.

The parser hands parts of an answer to SymPy's `sympify`, which calls `eval`, and a short answer can take any amount of
time and memory. Importing it is slow, so one process serves all the episodes of a worker.
"""

import functools
import json
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from arl_envs.errors import SetupError
from arl_envs.math.equivalence import is_right
from arl_envs.sandbox import Limits, Sandbox, SandboxError, receive, stop

CPU_SECONDS = 10.0  # not wall time, so that a busy host does not change a grade
_WALL_SECONDS = 90
_SERVER = Path(__file__).with_name("symbolic.py").read_text(encoding="utf-8")


class _TooCostly(Exception):
    """A comparison used up its CPU time."""


class Grader:
    """Owns the process that runs symbolic.py, which ends when the last of `users` is released."""

    def __init__(self, kind: str) -> None:
        self._sandbox = Sandbox(kind, Limits(memory=2**31))
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        try:
            self._ask("same_value", ["1", "1"])
        except SandboxError as error:
            raise SetupError(
                f"{error}\nInstall latex2sympy2-extended in {sys.prefix}, which the sandbox can read."
            ) from None

    def equal(self, problem: str, reference: str, answer: str) -> bool:
        """An answer that is too costly to work out is wrong. If the sandbox itself fails, this raises."""
        try:
            return is_right(problem, reference, answer, self._ask)
        except (_TooCostly, RecursionError):
            return False

    def _ask(self, function: str, arguments: list[str]) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = self._sandbox.start([sys.executable, "-sP", "-c", _SERVER])
            try:
                return self._exchange(self._process, [CPU_SECONDS, function, arguments])
            except BaseException:
                self._stop()  # a late verdict must not answer the next question
                raise

    def release(self, user: object) -> None:
        with self._lock:
            self.users.discard(user)
            if not self.users:
                self._stop()

    def _exchange(self, process: subprocess.Popen[bytes], request: list[object]) -> bool:
        assert process.stdin
        assert process.stderr
        process.stdin.write(f"{json.dumps(request)}\n".encode())
        if verdict := receive(process, 1, _WALL_SECONDS):
            return verdict == b"1"
        try:
            status = process.wait(1)
        except subprocess.TimeoutExpired:
            raise TimeoutError(
                f"The grader gave no answer in {_WALL_SECONDS} seconds. The host may be overloaded."
            ) from None
        if status in (-signal.SIGPROF, 128 + signal.SIGPROF):
            raise _TooCostly
        cause = process.stderr.read().decode(errors="replace")[-500:]
        raise SandboxError(f"The grader ended with status {status}. {cause}")

    def _stop(self) -> None:
        if self._process:
            stop(self._process)
        self._process = None


shared_grader = functools.cache(Grader)
