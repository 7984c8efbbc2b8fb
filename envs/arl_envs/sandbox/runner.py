"""`Sandbox`, which runs one command at a time within its limits."""

import contextlib
import functools
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from arl_envs.errors import SetupError, require_choice
from arl_envs.sandbox import syscalls
from arl_envs.sandbox.bubblewrap import WORKDIR, Bubblewrap
from arl_envs.sandbox.limits import Limits
from arl_envs.sandbox.processes import Process, SandboxError, kill, receive, run_to_end, spawn, stop
from arl_envs.sandbox.usage import Resource, UsageMonitor

PYTHON_FOLDERS = (sys.base_prefix, sys.prefix)
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
KILLED = 128 + signal.SIGKILL  # an exit status

_VARIABLES = {
    "USER": "sandbox",
    "PATH": SYSTEM_PATH,
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "MALLOC_ARENA_MAX": "1",  # or each thread would reserve 64 MiB of address space
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
_START_SECONDS = 60
_STACK_BYTES = 8 << 20  # each thread takes this much address space
# Enters the folder $0, which an earlier command may have locked, and runs the rest of its arguments.
# The dot that it prints tells a sandbox that never started from a command that failed.
_ENTER = '{ [ -x "$0" ] || chmod u+rwx "$0"; } && cd "$0" && printf . && exec "$@"'
_OPT_OUT = 'To run the model\'s code unprotected, with your files and network, set the option sandbox = "none".'


@dataclass(frozen=True, slots=True)
class Result:
    stdout: str
    stderr: str
    status: int  # as a shell gives it: 128 + N after signal N
    timed_out: bool
    exceeded: Resource | None = None  # the limit for which it was stopped


class Sandbox:
    """Each command starts afresh, sees the system's programs and the `readable` paths, and leaves no process.

    Where a `hidden` path lies within those, it looks empty. The kind "none" keeps the limits, but isolates nothing.
    """

    def __init__(
        self,
        kind: str = "bubblewrap",
        limits: Limits | None = None,
        *,
        readable: Iterable[str | Path] = PYTHON_FOLDERS,
        hidden: Iterable[str | Path] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        require_choice("sandbox", kind, ("bubblewrap", "none"))
        if not all(shutil.which(program, path=SYSTEM_PATH) for program in ("prlimit", "setpriv")):
            raise SetupError("Running a model's code needs Linux with prlimit and setpriv. Install util-linux.")
        self.limits = limits or Limits()
        self._variables = {**_VARIABLES, **(variables or {})}
        self._bubblewrap: Bubblewrap | None = None
        if kind == "bubblewrap":
            program = shutil.which("bwrap") or ""
            if reason := _why_unusable(program):
                raise SetupError(f"{reason} {_OPT_OUT}")
            self._bubblewrap = Bubblewrap(program, readable, hidden, tmp_bytes=self.limits.disk)

    def python(self, source: str, *, folder: Path | None = None) -> Result:
        return self.run([sys.executable, "-sP", "-"], stdin=source, folder=folder)

    def run(self, command: Sequence[str], *, stdin: str = "", folder: Path | None = None) -> Result:
        """Run to the end or the time limit. `folder` is the working directory, and the only place that keeps files."""
        limits = self.limits
        with contextlib.ExitStack() as stack:
            if folder is None and self._bubblewrap is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="arl-")))
            stdin_file = stack.enter_context(_input_file(stdin))
            process = self.start(command, stdin=stdin_file, folder=folder)
            stack.callback(stop, process)
            monitor = UsageMonitor(process.pid, limits.memory, folder, limits.disk + limits.checked_out)
            stdout, stderr, timed_out = run_to_end(process, limits, monitor)
            exceeded = monitor.final_check()

        if exceeded:
            limit = limits.memory if exceeded == "memory" else limits.disk
            stderr += f"\nThe program was stopped, since it took more than {limit / 2**20:g} MiB of {exceeded}.\n"
            return Result(stdout, stderr, KILLED, timed_out, exceeded)
        if process.returncode >= 0:
            return Result(stdout, stderr, process.returncode, timed_out)
        signal_number = -process.returncode
        if self._bubblewrap and not timed_out:  # it would have reported a signal to the command as a status
            raise SandboxError(f"The sandbox was killed from outside, by signal {signal_number}.")
        return Result(stdout, stderr, 128 + signal_number, timed_out)

    def start(self, command: Sequence[str], *, stdin: int = subprocess.PIPE, folder: Path | None = None) -> Process:
        """Start a process to talk to through its pipes. Time and output are the caller's to limit; end it by `stop`."""
        limits = self.limits
        prlimit = ["prlimit", f"--as={limits.memory}", f"--fsize={limits.disk}", "--core=0", f"--stack={_STACK_BYTES}:"]
        if self._bubblewrap:
            # The kernel counts processes for each user namespace, so sandboxes do not share the allowance.
            prlimit.append(f"--nproc={limits.processes}")
            enter = ["sh", "-c", _ENTER, WORKDIR if folder else "/tmp"]
            variables = {"HOME": "/tmp", **self._variables}
            process = self._bubblewrap.start([*prlimit, *enter, *command], stdin, variables, folder)
        else:
            # With no limit of its own, `timeout` passes the signal of this process's death to the whole group.
            die_with_parent = ["setpriv", "--pdeathsig", "TERM", "timeout", "0"]
            enter = ["sh", "-c", _ENTER, str(folder or tempfile.gettempdir())]
            variables = {"HOME": str(folder or "/"), **self._variables}
            process = spawn([*die_with_parent, *prlimit, *enter, *command], stdin, variables)
        _wait_until_started(process)
        return process


@contextlib.contextmanager
def _input_file(text: str) -> Iterator[int]:
    """A file, since a pipe would block on a command that does not read. It is read-only, so that it cannot grow."""
    with contextlib.ExitStack() as stack:
        with tempfile.NamedTemporaryFile(prefix="arl-") as writer:
            writer.write(text.encode(errors="replace"))
            writer.flush()
            reader = stack.enter_context(open(writer.name, "rb"))
        yield reader.fileno()


def _wait_until_started(process: Process) -> None:
    if receive(process, 1, _START_SECONDS):
        return
    assert process.stderr
    kill(process)
    cause = process.stderr.read().decode(errors="replace").strip()
    stop(process)
    raise SandboxError(f"The sandbox did not start: {cause or 'it gave no reason'}")


@functools.cache
def _why_unusable(bwrap: str) -> str | None:
    """Why the sandbox cannot be used on this machine, or None if it can. It is tried once in a process."""
    if not bwrap:
        return "The sandbox needs bubblewrap. Install it with `apt install bubblewrap`, or from conda-forge."
    if not syscalls.is_supported():
        return "The sandbox runs only on x86-64 and ARM64."
    limits = Limits(seconds=_START_SECONDS, processes=4)
    trial = Sandbox("none", limits)  # as the other kind, it would come back here
    trial._bubblewrap = Bubblewrap(bwrap, readable=(), hidden=(), tmp_bytes=limits.disk)
    try:
        result = trial.run(["sh", "-c", "for n in 1 2 3 4 5 6; do sleep 9 & echo $n; done"])
    except SandboxError as error:
        return (
            f"{error}\nIt needs bubblewrap 0.7 or later, and the right to create user namespaces. On Ubuntu, allow "
            "bwrap in AppArmor. In Docker, pass --security-opt with seccomp=unconfined, apparmor=unconfined and "
            "systempaths=unconfined."
        )
    processes_started = len(result.stdout.split())
    if not 0 < processes_started < 6:
        return "The sandbox cannot limit processes here. Use Linux 5.14 or later, and a user other than root."
    return None
