"""The trainer's handle on one worker process: limits each call's time, and replaces the process when it fails."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from arl_trainer.env_pool.calls import Failure, Make, Observation, Release, Reset, Step
from arl_trainer.env_pool.host import environment_lines

STACK_FILE = "arl-stack.txt"
BUILD_SECONDS = 3600  # a constructor may download, or build a cache
CLOSE_SECONDS = 10
LONGEST_CALL = 2_000_000  # seconds. poll counts milliseconds in 32 bits
# An environment that starts torch or vLLM itself must not take these for its own.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


@dataclass(slots=True)
class _Record:
    """Enough of an episode to rebuild it in another process."""

    make: Make
    timeout: float
    calls: list[Reset | Step] = field(default_factory=list)
    state: str = ""


class Worker:
    """Sends calls to one worker process. They run in order, on a thread of its own, and return futures."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "environment")
        self._process: _Process | None = None
        self._records: dict[int, _Record] = {}
        self._loaded: set[int] = set()  # the episodes that the present process holds
        self._closed = False
        self.call_began: float | None = None  # of a reset or step in progress

    def make(self, call: Make, timeout: float) -> Future[Any]:
        return self._thread.submit(self._make, _Record(call, timeout))

    def play(self, call: Reset | Step) -> Future[Any]:
        return self._thread.submit(self._play, call)

    def release(self, key: int) -> None:
        self._thread.submit(self._release, key)

    def renew(self) -> None:
        """The next call gets a new process."""
        self._thread.submit(self._renew)

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        process = self._process  # read once, since the thread may replace it
        if process is not None:
            process.end(patience=0 if process.busy else CLOSE_SECONDS)
        self._thread.shutdown()

    def _renew(self) -> None:
        if self._process is not None:
            self._process.end(patience=CLOSE_SECONDS)
        self._process = None
        self._loaded.clear()

    def _make(self, record: _Record) -> Any:
        self._records[record.make.key] = record
        answer = self._ask(record.make, BUILD_SECONDS)
        if not isinstance(answer, Failure):
            self._loaded.add(record.make.key)
        return answer

    def _play(self, call: Reset | Step) -> Observation | Failure:
        record = self._records[call.key]
        if call.key not in self._loaded:
            failure = self._rebuild(record)
            if failure is not None:
                return failure
        self.call_began = time.monotonic()
        answer = self._ask(call, record.timeout)
        self.call_began = None
        if isinstance(answer, Observation):
            record.calls.append(call)
            record.state = answer.state
        return answer

    def _rebuild(self, record: _Record) -> Failure | None:
        """Replay an episode in a new process. Another episode's failure ended the old one, which must not cost it."""
        answer = self._make(record)
        for call in record.calls:
            if isinstance(answer, Failure):
                break
            answer = self._ask(call, record.timeout)
        if isinstance(answer, Failure):
            return answer
        if isinstance(answer, Observation) and answer.state != record.state:
            return Failure("Its worker was replaced, and the same actions led to another state in the new one.")
        return None

    def _release(self, key: int) -> None:
        timeout = self._records.pop(key).timeout
        if key in self._loaded:
            self._loaded.remove(key)
            self._ask(Release(key=key), timeout)

    def _ask(self, call: Make | Reset | Step | Release, timeout: float) -> Any:
        """One call to the process. If that hangs or dies, the answer is a Failure, and the next call gets another."""
        if self._closed:
            return Failure("The run has ended.")
        if self._process is None:
            self._process = _Process()
        process = self._process
        method = type(call).__name__.lower()
        try:
            return process.ask(call, timeout)
        except TimeoutError:
            cause = f"{method}() took more than {timeout:g} s. If it needs that long, raise env.timeout."
            cause = f"{cause}\n{process.where()}".rstrip()
            process.end(patience=0)
        except (EOFError, OSError):
            status = process.end(patience=1)
            cause = f"The worker process died in {method}(), with status {status}."
        self._process = None
        self._loaded.clear()
        return Failure(cause)


class _Process:
    """A running worker process, with its socket and its scratch folder."""

    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="arl-worker-")
        self.busy = False  # a call has been sent, and not answered
        self._connection, theirs = Pipe()
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "arl_trainer.env_pool.serve", str(theirs.fileno())],
                env=variables | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": self._scratch},
                stdin=subprocess.PIPE,
                stdout=2,  # what an environment prints is no part of a command's result
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its children can be ended with it
            )

    def ask(self, call: Any, timeout: float) -> Any:
        self.busy = True
        self._connection.send(call)
        if not self._connection.poll(min(timeout, LONGEST_CALL)):
            raise TimeoutError
        answer = self._connection.recv()
        self.busy = False
        return answer

    def where(self) -> str:
        """The lines that a stuck call is in."""
        self._child.send_signal(signal.SIGUSR2)  # on which it writes its stack
        time.sleep(0.2)
        try:
            stack = Path(self._scratch, STACK_FILE).read_text(errors="replace")
        except OSError:
            return ""
        innermost_first = re.findall(r'File "(.*)", line (\d+) in (.*)', stack)
        frames = reversed(innermost_first)
        return environment_lines(traceback.FrameSummary(file, int(line), name) for file, line, name in frames)

    def end(self, *, patience: float) -> int:
        """Give the environments this long to close, then kill whatever is left. Return the exit status."""
        if not self.busy:
            self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        assert self._child.stdin is not None
        self._child.stdin.close()
        status = self._child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return status
