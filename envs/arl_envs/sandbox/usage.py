"""Measures what a sandboxed program holds in all. The kernel limits one process or file, and cgroups need root."""

import os
import re
import shutil
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

_MIN_INTERVAL = 0.02  # seconds between two measurements
_IDLE_FACTOR = 4  # after a measurement, wait this many times as long as it took
_MIN_FILE_BYTES = 4096  # so that empty files count too
_BLOCK_BYTES = 512  # the unit of st_blocks
_SHARED_MAP = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) +/dev/zero \(deleted\)$", re.MULTILINE)  # start, end, inode

Resource = Literal["memory", "disk"]


class UsageMonitor:
    """Compares the memory of a process's descendants, and the size of their working folder, with limits in bytes."""

    def __init__(self, pid: int, memory_limit: int, folder: Path | None, disk_limit: int) -> None:
        self._pid = pid
        self._memory_limit = memory_limit
        self._folder = folder
        self._disk_limit = disk_limit
        self._exceeded: Resource | None = None
        self._memory_due = self._disk_due = time.monotonic() + _MIN_INTERVAL

    def check(self) -> Resource | None:
        """The limit that is exceeded, if any. Call it often: it measures only when that is due."""
        now = time.monotonic()
        if now >= self._memory_due:
            if self._holds_too_much_memory():
                self._exceeded = "memory"
            self._memory_due = _next_due(now)
        now = time.monotonic()
        if self._folder and now >= self._disk_due:
            if folder_bytes(self._folder) + self._deleted_bytes(self._folder) > self._disk_limit:
                self._exceeded = "disk"
            self._disk_due = _next_due(now)
        return self._exceeded

    def final_check(self) -> Resource | None:
        """Call it after the program has ended, since its files stay."""
        if self._folder and not self._exceeded and folder_bytes(self._folder) > self._disk_limit:
            self._exceeded = "disk"
        return self._exceeded

    def _processes(self) -> list[psutil.Process]:
        return list(psutil.Process(self._pid).children(recursive=True))

    def _holds_too_much_memory(self) -> bool:
        private_bytes: dict[int, int] = {}  # by process
        shared_bytes: dict[str, int] = {}  # by map
        for process in self._processes():
            with suppress(psutil.Error, OSError):
                usage = process.memory_info()
                private_bytes[process.pid] = usage.rss - usage.shared
                shared_bytes |= _shared_maps(process.pid)
        room = self._memory_limit - sum(shared_bytes.values())
        if sum(private_bytes.values()) <= room:
            return False
        return sum(_proportional_bytes(pid, resident) for pid, resident in private_bytes.items()) > room

    def _deleted_bytes(self, folder: Path) -> int:
        """The size of the folder's files that have lost their name, but are still open."""
        sizes = {}
        for process in self._processes():
            with suppress(OSError):
                device = folder.stat().st_dev
                for file in _open_files(process.pid):
                    if stat.S_ISREG(file.st_mode) and file.st_nlink == 0 and file.st_dev == device:
                        sizes[file.st_ino] = _BLOCK_BYTES * file.st_blocks
        return sum(sizes.values())


def _open_files(pid: int) -> list[os.stat_result]:
    files = []
    for link in list(os.scandir(f"/proc/{pid}/fd")):
        with suppress(OSError):
            files.append(os.stat(link))
    return files


def _shared_maps(pid: int) -> dict[str, int]:
    """The size of each anonymous shared map, by inode. Its pages stay even when no process has them resident."""
    maps = _SHARED_MAP.findall(_proc(pid, "maps"))
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in maps}


def _proportional_bytes(pid: int, resident: int) -> int:
    """The proportional set size, which counts a page that forks share only once. It is slower to read."""
    try:
        found = re.search(r"^Pss_Anon: +(\d+) kB", _proc(pid, "smaps_rollup"), re.MULTILINE)
    except PermissionError:
        return resident
    except OSError:  # it has ended
        return 0
    return 1024 * int(found[1]) if found else resident


def _proc(pid: int, name: str) -> str:
    return Path(f"/proc/{pid}/{name}").read_text(errors="replace")


def folder_bytes(folder: Path) -> int:
    """The disk space that a folder takes. `find` copes with any depth, and follows no link."""
    command = ["/usr/bin/find", str(folder), "-printf", "%b\n"]
    listing = subprocess.run(command, capture_output=True, check=False, env={"LC_ALL": "C"})
    bwrap = shutil.which("bwrap")
    if b"Permission denied" in listing.stderr and bwrap:
        # In a user namespace, an owner can read the folders that it has locked.
        as_owner = [bwrap, "--unshare-user", "--uid", "0", "--cap-add", "CAP_DAC_READ_SEARCH", "--ro-bind", "/", "/"]
        listing = subprocess.run([*as_owner, *command], capture_output=True, check=False)
    return sum(max(_MIN_FILE_BYTES, _BLOCK_BYTES * int(blocks)) for blocks in listing.stdout.split())


def _next_due(began: float) -> float:
    now = time.monotonic()
    return now + max(_MIN_INTERVAL, _IDLE_FACTOR * (now - began))
