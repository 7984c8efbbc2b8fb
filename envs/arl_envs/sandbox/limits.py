"""How much a sandboxed program may use."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    seconds: float = 10  # of wall time
    memory: int = 2**30  # bytes that all its processes hold together, and of address space for each
    disk: int = 2**26  # bytes in any one file, in all of /tmp, and in the working folder
    checked_out: int = 0  # further bytes that the working folder may hold, for the files that it starts with
    output: int = 2**16  # bytes kept of each stream, half from each end
    processes: int = 64  # threads included
