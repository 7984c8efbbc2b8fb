import platform

import pytest

from arl_trainer.launch import heap
from tests.support.processes import python

# Prints the page faults of a second large allocation, and the MiB that the setting itself took.
CHECK = """
import resource, sys
from arl_trainer.launch.heap import keep_freed_memory

def usage():
    return resource.getrusage(resource.RUSAGE_SELF)

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

before = resident()
keep_freed_memory()
taken = resident() - before
bytearray(int(sys.argv[1]) << 20)
faults = usage().ru_minflt
bytearray(int(sys.argv[1]) << 20)
print(usage().ru_minflt - faults, taken >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_freed_memory_is_reused_without_faults_and_the_room_for_it_takes_none():
    reserves_room = heap._huge_pages_need_asking() and heap._address_space_is_free()
    faults, taken = map(int, python("-c", CHECK, "200" if reserves_room else "20").stdout.split())
    assert faults < 20
    assert taken < 8
