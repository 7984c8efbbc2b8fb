"""The sandbox's seccomp filter. It refuses the calls that would hold memory where no process is charged for it."""

import errno
import os
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager

# For each machine: its audit code, and the numbers of mount, memfd_create, shmget, msgget and semget.
_MACHINES = {
    "x86_64": (0xC000003E, (165, 319, 29, 68, 64)),
    "aarch64": (0xC00000B7, (40, 279, 194, 186, 190)),
}
_EVERYWHERE = (425, 430, 447)  # io_uring_setup, fsopen and memfd_secret
_X32 = 0x40000000  # x86-64 has the same calls again from this number on
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE = 0, 4  # offsets in struct seccomp_data
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS  # libraries take ENOSYS for an old kernel, and do without


def is_supported() -> bool:
    return platform.machine() in _MACHINES


@contextmanager
def filter_file() -> Iterator[int]:
    """A descriptor from which bubblewrap reads the filter."""
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(_program())
        yield reader


def _program() -> bytes:
    """Classic BPF. An instruction is its code, how many to skip if true and if false, and an operand."""
    architecture, refused = _MACHINES[platform.machine()]
    refuse = (_RETURN, 0, 0, _REFUSE)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for number in (*refused, *_EVERYWHERE):
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
