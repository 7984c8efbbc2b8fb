"""Runs a model's code under bubblewrap: no network, no host files, and limits on time, memory, output and processes."""

import contextlib
import functools
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from arl_envs.errors import SetupError, require
from arl_envs.sandbox import syscalls
from arl_envs.sandbox.usage import Meter

PYTHON_FOLDERS = (sys.base_prefix, sys.prefix)
WORKDIR = "/testbed"
_NOBODY = 65534
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_PATH = "/usr/local/bin:/usr/bin:/bin"
_START_SECONDS = 60
_STACK_BYTES = 8 << 20  # each thread takes this much address space
# The dot tells a sandbox that never started from a command that failed. An earlier command may have locked the folder.
_ENTER = '{ [ -x "$0" ] || chmod u+rwx "$0"; } && cd "$0" && printf . && exec "$@"'
_OPT_OUT = 'To run the model\'s code unprotected, with your files and network, set the option sandbox = "none".'


class SandboxError(RuntimeError):
    """The sandbox failed, rather than the command in it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    seconds: float = 10  # of wall time
    memory: int = 2**30  # bytes that all its processes hold together, and of address space for each
    disk: int = 2**26  # bytes in any one file, in all of /tmp, and in the working folder
    checked_out: int = 0  # further bytes that the working folder may hold, for the files that it starts with
    output: int = 2**16  # bytes kept of each stream, half from each end
    processes: int = 64  # threads included


@dataclass(frozen=True, slots=True)
class Result:
    stdout: str
    stderr: str
    status: int  # as a shell gives it: 128 + N after signal N
    timed_out: bool
    exceeded: Literal["memory", "disk"] | None = None  # the limit for which it was stopped


class Sandbox:
    """Each command starts afresh, sees the system's programs and the `readable` paths, and leaves no process.

    Where a `hidden` path lies within those, it looks empty.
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
        require(kind in ("bubblewrap", "none"), "sandbox", kind, "bubblewrap or none")
        self.limits, self._isolated = limits or Limits(), kind == "bubblewrap"
        self._readable = sorted({Path(path).absolute() for path in readable})
        self._hidden = _showing_through(hidden, self._readable)
        self._variables = {"PATH": _PATH, "LANG": "C.UTF-8", "PYTHONHASHSEED": "0"}
        self._variables["MALLOC_ARENA_MAX"] = "1"  # or each thread would reserve 64 MiB of address space
        self._variables |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **(variables or {})}
        if not all(shutil.which(program, path=_PATH) for program in ("prlimit", "setpriv")):
            raise SetupError("Running a model's code needs Linux with prlimit and setpriv. Install util-linux.")
        self._drops_root = self._isolated and os.geteuid() == 0 and _nobody_exists()
        self._bwrap = shutil.which("bwrap") or ""
        if self._isolated and (fault := _fault(self._bwrap)):
            raise SetupError(f"{fault} {_OPT_OUT}")

    def python(self, source: str, *, folder: Path | None = None) -> Result:
        return self.run([sys.executable, "-sP", "-"], stdin=source, folder=folder)

    def run(self, command: Sequence[str], *, stdin: str = "", folder: Path | None = None) -> Result:
        """Run to the end or the time limit. `folder` is the working directory, and the only place that keeps files."""
        with contextlib.ExitStack() as stack:
            if folder is None and not self._isolated:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="arl-")))
            # A file, since a pipe would block on a command that does not read. Read-only, so that it cannot grow.
            with tempfile.NamedTemporaryFile(prefix="arl-") as written:
                written.write(stdin.encode(errors="replace"))
                written.flush()
                source = stack.enter_context(open(written.name, "rb"))
            process = self.start(command, stdin=source.fileno(), folder=folder)
            stack.callback(stop, process)
            meter = Meter(process.pid, self.limits.memory, folder, self.limits.disk + self.limits.checked_out)
            stdout, stderr, timed_out = _collect(process, self.limits, meter)
            exceeded = meter.last_look()
        status = process.returncode
        if exceeded:
            limit = getattr(self.limits, exceeded)
            stderr += f"\nThe program was stopped, since it took more than {limit / 2**20:g} MiB of {exceeded}.\n"
            return Result(stdout, stderr, 128 + signal.SIGKILL, timed_out, exceeded)
        if status < 0 and self._isolated and not timed_out:
            raise SandboxError(f"The sandbox was killed from outside, by signal {-status}.")
        return Result(stdout, stderr, status if status >= 0 else 128 - status, timed_out)

    def start(
        self, command: Sequence[str], *, stdin: int = subprocess.PIPE, folder: Path | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a process to talk to through its pipes. Time and output are the caller's to limit; end it by `stop`."""
        limits = self.limits
        prlimit = ["prlimit", f"--as={limits.memory}", f"--fsize={limits.disk}", "--core=0"]
        prlimit.append(f"--stack={_STACK_BYTES}:")
        if self._isolated:
            # The kernel counts processes for each user namespace, so sandboxes do not share the allowance.
            inner = [*prlimit, f"--nproc={limits.processes}", "sh", "-c", _ENTER, WORKDIR if folder else "/tmp"]
            with syscalls.filter_file() as rules:
                process = self._start_isolated([*inner, *command], stdin, folder, rules)
        else:
            # With no limit of its own, `timeout` passes the signal of this process's death to the whole group.
            outer = ["setpriv", "--pdeathsig", "TERM", "timeout", "0", *prlimit, "sh", "-c", _ENTER]
            process = self._spawn([*outer, str(folder or tempfile.gettempdir()), *command], stdin, str(folder or "/"))
        assert process.stderr
        if not receive(process, 1, _START_SECONDS):
            _kill(process)
            cause = process.stderr.read().decode(errors="replace").strip()
            stop(process)
            raise SandboxError(f"The sandbox did not start: {cause or 'it gave no reason'}")
        return process

    def _start_isolated(
        self, command: list[str], stdin: int, folder: Path | None, rules: int
    ) -> subprocess.Popen[bytes]:
        bwrap = [self._bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
        bwrap += ["--seccomp", str(rules)]
        bwrap += ["--hostname", "sandbox", "--cap-drop", "ALL", *self._mounts(folder), "--chdir", "/"]
        if not self._drops_root:
            return self._spawn([*bwrap, "--", *command], stdin, "/tmp", (rules,))
        # The process limit does not bind root. So root sets up the mounts, which may lie in its private home, and
        # then becomes nobody. bubblewrap maps only one user, so it waits while this process maps both.
        if folder:
            os.chown(folder, _NOBODY, _NOBODY)
        (info, info_end), (wait_end, wait) = os.pipe(), os.pipe()
        bwrap += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        bwrap += ["--info-fd", str(info_end), "--userns-block-fd", str(wait_end), "--"]
        bwrap += ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--inh-caps=-all"]
        with open(info, "rb") as report, open(wait, "wb"):
            with open(info_end, "wb"), open(wait_end, "rb"):
                process = self._spawn([*bwrap, *command], stdin, "/tmp", (info_end, wait_end, rules))
            try:
                if text := report.read():  # if there is none, `start` reports why
                    for table in ("uid_map", "gid_map"):
                        path = Path(f"/proc/{json.loads(text)['child-pid']}/{table}")
                        path.write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1\n")
            except OSError as error:
                stop(process)
                raise SandboxError(f"The sandbox could not map its users: {error}") from None
        return process

    def _mounts(self, folder: Path | None) -> list[str]:
        mounts = ["--proc", "/proc", "--dev", "/dev", "--dir", "/etc"]
        for path in ("/tmp", "/dev/shm"):
            mounts += ["--perms", "1777", "--size", str(self.limits.disk), "--tmpfs", path]
        for path in _SYSTEM:
            mounts += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
        for place in sorted({*self._readable, *self._hidden}):  # a folder comes before what is in it
            if place not in self._hidden:
                mounts += ["--dir", str(place.parent), "--ro-bind", str(place), str(place)]
            elif place.is_dir():
                mounts += ["--tmpfs", str(place)]
            else:
                mounts += ["--ro-bind", os.devnull, str(place)]
        if folder:
            mounts += ["--bind", str(folder), WORKDIR]
        for place in (*filter(Path.is_dir, self._hidden), Path("/dev"), Path("/")):  # memory with no size limit
            mounts += ["--remount-ro", str(place)]
        return mounts

    def _spawn(self, command: list[str], stdin: int, home: str, keep: Sequence[int] = ()) -> subprocess.Popen[bytes]:
        started = _spawner(os.getpid()).submit(
            subprocess.Popen,
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={"HOME": home, "USER": "sandbox"} | self._variables,
            pass_fds=keep,
            start_new_session=True,
        )
        return started.result()


def _showing_through(hidden: Iterable[str | Path], readable: Sequence[Path]) -> set[Path]:
    """Where the hidden paths would show in the sandbox. A folder within another one needs no cover of its own."""
    shown = [*(Path(path) for path in _SYSTEM if not os.path.islink(path)), *readable]
    places = {
        root / real.relative_to(root.resolve())
        for real in {Path(path).resolve() for path in hidden if os.path.exists(path)}
        for root in shown
        if root.resolve() in real.parents
    }
    mounted = sorted({*places, *shown})
    return {place for place in places if [one for one in mounted if one in place.parents][-1] not in places}


@functools.cache
def _spawner(_pid: int) -> ThreadPoolExecutor:
    """A thread that lasts as long as this process, since a sandbox dies with the thread that started it."""
    return ThreadPoolExecutor(1, "sandbox")


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a process from `Sandbox.start`, with all that it started."""
    _kill(process)
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe:
            pipe.close()


def receive(process: subprocess.Popen[bytes], size: int, seconds: float) -> bytes:
    """Up to `size` bytes of a started process's output. Empty if it ends, or stays silent that long."""
    assert process.stdout
    pipe = select.poll()
    pipe.register(process.stdout, select.POLLIN)
    return process.stdout.read(size) if pipe.poll(seconds * 1000) else b""


def shorten(text: str, length: int) -> str:
    """Keeps both ends of a long text."""
    return text if len(text) <= length else f"{text[: length // 2]}\n[...]\n{text[-(length // 2) :]}"


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:  # until it is waited for, its id cannot be reused
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _collect(process: subprocess.Popen[bytes], limits: Limits, meter: Meter) -> tuple[str, str, bool]:
    assert process.stdout
    assert process.stderr
    kept = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    half, cut, unfinished, pipes = limits.output // 2, set(), set(kept), select.poll()
    for pipe in kept:
        pipes.register(pipe, select.POLLIN)
    deadline, timed_out = time.monotonic() + limits.seconds, False
    while unfinished or process.returncode is None:
        if process.returncode is None:
            exited = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            timed_out = not exited and time.monotonic() > deadline
            if exited or timed_out or meter.look():
                _kill(process)
                deadline = time.monotonic() + 2  # for the pipes to drain
        elif time.monotonic() > deadline:
            break
        for pipe, _ in pipes.poll(20 if unfinished else 1):
            if not (chunk := os.read(pipe, 2**16)):
                pipes.unregister(pipe)
                unfinished.remove(pipe)
            kept[pipe] += chunk
            if len(kept[pipe]) > limits.output:
                del kept[pipe][half:-half]
                cut.add(pipe)
    for pipe in cut:
        kept[pipe][half:half] = b"\n[...]\n"
    stdout, stderr = (data.decode(errors="replace") for data in kept.values())
    return stdout, stderr, timed_out


def _nobody_exists() -> bool:
    """False in a rootless container with one user, whose root is an ordinary user to the kernel."""
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return any(first <= _NOBODY < first + count for first, _, count in ranges)


@functools.cache
def _fault(bwrap: str) -> str | None:
    """Why the sandbox cannot be used on this machine. Tried once in a process."""
    if not bwrap:
        return "The sandbox needs bubblewrap. Install it with `apt install bubblewrap`, or from conda-forge."
    if not syscalls.is_supported():
        return "The sandbox runs only on x86-64 and ARM64."
    sandbox = Sandbox("none", Limits(seconds=_START_SECONDS, processes=4), readable=())
    sandbox._isolated, sandbox._drops_root = True, os.geteuid() == 0 and _nobody_exists()
    try:
        result = sandbox.run(["sh", "-c", "for n in 1 2 3 4 5 6; do sleep 9 & echo $n; done"])
    except SandboxError as error:
        return (
            f"{error}\nIt needs bubblewrap 0.7 or later, and the right to create user namespaces. On Ubuntu, allow "
            "bwrap in AppArmor. In Docker, pass --security-opt with seccomp=unconfined, apparmor=unconfined and "
            "systempaths=unconfined."
        )
    if not 0 < len(result.stdout.split()) < 6:
        return "The sandbox cannot limit processes here. Use Linux 5.14 or later, and a user other than root."
    return None
