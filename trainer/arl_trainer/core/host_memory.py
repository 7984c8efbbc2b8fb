"""How much host memory this process can still take. Under SLURM or in a container, that is less than the node has."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """Where one version of control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    cache: tuple[str, ...]  # in memory.stat. The usage includes it, but the kernel gives it up when asked


# By the controller that /proc/self/cgroup names. Version 2 names none.
_VERSIONS = {
    "": _Files("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Files(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def available_bytes() -> int:
    return int(min([psutil.virtual_memory().available, *_room_in_groups()]))


def _room_in_groups() -> Iterator[int]:
    """What is left of each limit on this process's control group, and on the groups above it."""
    if not MEMBERSHIPS.exists():
        return
    for line in MEMBERSHIPS.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        files = _VERSIONS[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # it has no limit, or a container hides it
                yield _room_in(CGROUPS / files.folder / group, files)


def _room_in(group: Path, files: _Files) -> int:
    limit = int((group / files.limit).read_text())
    usage = int((group / files.usage).read_text())
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit - usage + sum(int(statistics[name]) for name in files.cache)
