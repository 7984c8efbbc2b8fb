"""The sandbox's seccomp filter. It refuses the calls that would hold memory where no process is charged for it."""

import errno
import os
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class _Machine(NamedTuple):
    audit_code: int
    refused_calls: dict[str, int]


_MACHINES = {
    "x86_64": _Machine(0xC000003E, {"mount": 165, "memfd_create": 319, "shmget": 29, "msgget": 68, "semget": 64}),
    "aarch64": _Machine(0xC00000B7, {"mount": 40, "memfd_create": 279, "shmget": 194, "msgget": 186, "semget": 190}),
}
_REFUSED_EVERYWHERE = {"io_uring_setup": 425, "fsopen": 430, "memfd_secret": 447}
_FIRST_X32_CALL = 0x40000000  # x86-64 has the same calls again from this number on

# Classic BPF's operations.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_RETURN = 0x06

# Offsets in struct seccomp_data.
_CALL_NUMBER = 0
_ARCHITECTURE = 4

# What the filter returns.
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.ENOSYS  # libraries take ENOSYS for an old kernel, and do without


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
    machine = _MACHINES[platform.machine()]
    refuse = _instruction(_RETURN, _REFUSE)
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_IF_EQUAL, machine.audit_code, skip_if_true=1),
        refuse,
        _instruction(_LOAD, _CALL_NUMBER),
        _instruction(_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        refuse,
    ]
    for number in (machine.refused_calls | _REFUSED_EVERYWHERE).values():
        program += [_instruction(_IF_EQUAL, number, skip_if_false=1), refuse]
    program.append(_instruction(_RETURN, _ALLOW))
    return b"".join(program)


def _instruction(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)
