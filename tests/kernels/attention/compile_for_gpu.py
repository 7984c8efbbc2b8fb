"""Compiles tree attention's three kernels for a card that is not there, and prints what came out.

It takes a compute capability, and cases as DTYPE:KEY_SIZE:VALUE_SIZE or DTYPE:KEY_SIZE:VALUE_SIZE:WINDOW.
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton

from arl_kernels import tree_attention
from tests.kernels.attention.forests import forest, group, states_for
from tests.kernels.compile_for_gpu import describe, main

# Triton would compile anew for a count of 1 or a multiple of 16. These also split the heads in different ways.
OTHER_FORESTS = forest((1,)), forest((16,)), forest((1024,)), forest(group(700, 3, 333)), forest(*[(1,)] * 999)


def run(case, ends, *, by_head=False):
    dtype, key_size, value_size, *window = case.split(":")
    states = states_for(len(ends), getattr(torch, dtype), sizes=(int(key_size), int(value_size)))
    if by_head:  # the stride between heads then depends on the token count
        states = [part.transpose(0, 1).contiguous().transpose(0, 1) for part in states]
    tree_attention(*states, ends, window=int(window[0]) if window else None, backend="triton").sum().backward()


def launches(cases):
    for case in cases:
        run(case, forest(group(100, 2, 51)))
        yield case
        for ends in OTHER_FORESTS:
            run(case, ends)
            run(case, ends, by_head=True)
        yield f"{case} on other forests"


def describe_further(kernel):
    return describe(kernel) | {"tensor_memory": kernel.metadata.tmem_size, "serialized": is_serialized(kernel)}


def is_serialized(kernel):
    """Whether ptxas made each of Hopper's products wait for the one before, which it does without failing."""
    if "wgmma" not in kernel.asm["ptx"]:
        return False
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    return all("gsb0" in product for product in re.findall(r"HGMMA.*", code))


if __name__ == "__main__":
    main(int(sys.argv[1]), lambda: launches(sys.argv[2:]), describe_further)
