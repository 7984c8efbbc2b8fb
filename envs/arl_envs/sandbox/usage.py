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

INTERVAL = 0.02  # seconds between two looks, at the least
IDLE_SHARE = 4  # after a look it waits this many times as long as the look took
LEAST_FILE_BYTES = 4096  # so that empty files count too

Exceeded = Literal["memory", "disk"]


class Meter:
    def __init__(self, pid: int, memory: int, folder: Path | None, disk: int) -> None:
        self._pid, self._memory, self._folder, self._disk = pid, memory, folder, disk
        self._exceeded: Exceeded | None = None
        self._next_memory = self._next_disk = time.monotonic() + INTERVAL

    def look(self) -> Exceeded | None:
        """Call it often while the program runs. It measures only when that is due."""
        if (began := time.monotonic()) >= self._next_memory:
            if self._holds_too_much_memory():
                self._exceeded = "memory"
            self._next_memory = _next_look(began)
        if self._folder and (began := time.monotonic()) >= self._next_disk:
            if folder_bytes(self._folder) + self._deleted_bytes() > self._disk:
                self._exceeded = "disk"
            self._next_disk = _next_look(began)
        return self._exceeded

    def last_look(self) -> Exceeded | None:
        """After the program has ended, since its files stay."""
        if self._folder and not self._exceeded and folder_bytes(self._folder) > self._disk:
            self._exceeded = "disk"
        return self._exceeded

    def _processes(self) -> list[psutil.Process]:
        return list(psutil.Process(self._pid).children(recursive=True))

    def _holds_too_much_memory(self) -> bool:
        own, shared = {}, dict[str, int]()
        for process in self._processes():
            with suppress(psutil.Error, OSError):
                usage = process.memory_info()
                own[process.pid] = usage.rss - usage.shared
                shared |= _shared_maps(process.pid)
        room = self._memory - sum(shared.values())
        if sum(own.values()) <= room:
            return False
        return sum(_proportional(pid, resident) for pid, resident in own.items()) > room

    def _deleted_bytes(self) -> int:
        """Of the folder's files that have lost their name, but are still open."""
        assert self._folder is not None
        sizes = {}
        for process in self._processes():
            with suppress(OSError):
                device = self._folder.stat().st_dev
                for link in list(os.scandir(f"/proc/{process.pid}/fd")):
                    with suppress(OSError):
                        file = os.stat(link)
                        if stat.S_ISREG(file.st_mode) and file.st_nlink == 0 and file.st_dev == device:
                            sizes[file.st_ino] = 512 * file.st_blocks
        return sum(sizes.values())


def _shared_maps(pid: int) -> dict[str, int]:
    """The size of each anonymous shared map, by inode. Its pages stay even when no process has them resident."""
    maps = re.findall(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) +/dev/zero \(deleted\)$", _proc(pid, "maps"), re.MULTILINE)
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in maps}


def _proportional(pid: int, resident: int) -> int:
    """This is slower to read, and counts a page that forks share only once."""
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
    """find copes with any depth, and follows no link."""
    command = ["/usr/bin/find", str(folder), "-printf", "%b\n"]
    listing = subprocess.run(command, capture_output=True, check=False, env={"LC_ALL": "C"})
    if b"Permission denied" in listing.stderr and (bwrap := shutil.which("bwrap")):
        # In a user namespace, an owner can read the folders that it has locked.
        as_owner = [bwrap, "--unshare-user", "--uid", "0", "--cap-add", "CAP_DAC_READ_SEARCH", "--ro-bind", "/", "/"]
        listing = subprocess.run([*as_owner, *command], capture_output=True, check=False)
    return sum(max(LEAST_FILE_BYTES, 512 * int(blocks)) for blocks in listing.stdout.split())


def _next_look(began: float) -> float:
    now = time.monotonic()
    return now + max(INTERVAL, IDLE_SHARE * (now - began))
