"""Builds bubblewrap's command line: which files a program sees, and which user it runs as."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from arl_envs.sandbox import syscalls
from arl_envs.sandbox.processes import Process, SandboxError, spawn, stop

WORKDIR = "/testbed"  # where the working folder appears
_NOBODY = 65534
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")


class Bubblewrap:
    """Starts commands that see only the system's programs and the `readable` paths, less the `hidden` ones."""

    def __init__(
        self, program: str, readable: Iterable[str | Path], hidden: Iterable[str | Path], tmp_bytes: int
    ) -> None:
        self._program = program
        self._readable = sorted({Path(path).absolute() for path in readable})
        self._hidden = _places_to_cover(hidden, self._readable)
        self._tmp_bytes = tmp_bytes
        self._drops_root = os.geteuid() == 0 and _nobody_exists()

    def start(self, command: Sequence[str], stdin: int, variables: Mapping[str, str], folder: Path | None) -> Process:
        with syscalls.filter_file() as seccomp:
            bwrap = [self._program, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
            bwrap += ["--seccomp", str(seccomp)]
            bwrap += ["--hostname", "sandbox", "--cap-drop", "ALL"]
            bwrap += [*self._mounts(folder), "--chdir", "/"]
            if not self._drops_root:
                return spawn([*bwrap, "--", *command], stdin, variables, pass_fds=[seccomp])
            if folder:
                os.chown(folder, _NOBODY, _NOBODY)
            return _start_as_nobody(bwrap, command, stdin, variables, seccomp)

    def _mounts(self, folder: Path | None) -> list[str]:
        mounts = ["--proc", "/proc", "--dev", "/dev", "--dir", "/etc"]
        for path in ("/tmp", "/dev/shm"):
            mounts += ["--perms", "1777", "--size", str(self._tmp_bytes), "--tmpfs", path]
        for path in _SYSTEM:
            if os.path.islink(path):
                mounts += ["--symlink", os.readlink(path), path]
            else:
                mounts += ["--ro-bind-try", path, path]
        for place in sorted({*self._readable, *self._hidden}):  # a folder comes before what is in it
            if place not in self._hidden:
                mounts += ["--dir", str(place.parent), "--ro-bind", str(place), str(place)]
            elif place.is_dir():
                mounts += ["--tmpfs", str(place)]
            else:
                mounts += ["--ro-bind", os.devnull, str(place)]
        if folder:
            mounts += ["--bind", str(folder), WORKDIR]
        # These are in memory and have no size limit, so nothing may write to them.
        hidden_folders = [str(place) for place in self._hidden if place.is_dir()]
        for path in (*hidden_folders, "/dev", "/"):
            mounts += ["--remount-ro", path]
        return mounts


def _start_as_nobody(
    bwrap: list[str], command: Sequence[str], stdin: int, variables: Mapping[str, str], seccomp: int
) -> Process:
    """The process limit does not bind root, so the command must run as another user.

    Root still sets up the mounts, which may lie in its private home. bubblewrap maps only one user, so it reports
    its child's id on one pipe, and waits on another while this process maps both users.
    """
    info_reader, info_writer = os.pipe()
    block_reader, block_writer = os.pipe()
    arguments = [*bwrap, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    arguments += ["--info-fd", str(info_writer), "--userns-block-fd", str(block_reader), "--"]
    arguments += ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--inh-caps=-all"]
    with open(info_reader, "rb") as info_pipe, open(block_writer, "wb"):  # closing the second lets bubblewrap go on
        try:
            process = spawn([*arguments, *command], stdin, variables, pass_fds=[info_writer, block_reader, seccomp])
        finally:
            os.close(info_writer)
            os.close(block_reader)
        try:
            info = info_pipe.read()
            if info:  # if there is none, `Sandbox.start` reports why
                _map_root_and_nobody(json.loads(info)["child-pid"])
        except OSError as error:
            stop(process)
            raise SandboxError(f"The sandbox could not map its users: {error}") from None
    return process


def _map_root_and_nobody(pid: int) -> None:
    for table in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{table}").write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1\n")


def _nobody_exists() -> bool:
    """False in a rootless container with one user, whose root is an ordinary user to the kernel."""
    for line in Path("/proc/self/uid_map").read_text().splitlines():
        first, _outside, count = map(int, line.split())
        if first <= _NOBODY < first + count:
            return True
    return False


def _places_to_cover(hidden: Iterable[str | Path], readable: Sequence[Path]) -> set[Path]:
    """Where the hidden paths would show in the sandbox. One within a covered folder needs no cover of its own."""
    visible = [Path(path) for path in _SYSTEM if not os.path.islink(path)] + list(readable)
    real_paths = {Path(path).resolve() for path in hidden if os.path.exists(path)}
    places = set()
    for root in visible:
        real_root = root.resolve()
        for path in real_paths:
            if real_root in path.parents:
                places.add(root / path.relative_to(real_root))

    mounted = {*places, *visible}
    to_cover = set()
    for place in places:
        nearest_mount = next(parent for parent in place.parents if parent in mounted)
        if nearest_mount not in places:
            to_cover.add(place)
    return to_cover
