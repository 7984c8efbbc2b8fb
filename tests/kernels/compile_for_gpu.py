"""Compiles every kernel that the launchers would run on one kind of card, with no GPU, and prints what came out.

It goes through the real launchers, so the compiler sees the signatures and alignments of a real launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from arl_kernels.backends import gpu
from arl_kernels.records import Chunk, Head, RowPass, Terms, Tokens
from tests.support.triton_on_cpu import pretend_card

INSTRUCTIONS = {
    "mma.sync": r"\bmma\.sync",
    "wgmma": r"wgmma\.mma_async",
    "tcgen05": r"tcgen05\.mma",
    "cp.async": r"cp\.async\.c[ag]",
    "tma": r"cp\.async\.bulk\.tensor",
    "atomic": r"\b(atom|red)\.global",
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "instructions": [name for name, pattern in INSTRUCTIONS.items() if re.search(pattern, kernel.asm["ptx"])],
    }


def sweep(backend, dtype=torch.bfloat16, rows=100, width=256, keep=True, bias=False, softcap=False):
    weight = torch.zeros(1000, width, dtype=dtype)
    floats = torch.zeros(rows)
    head = Head(
        weight=weight, bias=torch.zeros(1000) if bias else None, logit_scale=1.0, softcap=30.0 if softcap else None
    )
    chunk = Chunk(hidden=weight[:rows].clone(), labels=floats.long(), inv_temperature=floats)
    storage = torch.empty(rows * 1024, dtype=head.workspace_dtype)
    workspace = backend.workspace_view(head, rows, storage) if keep else None
    backend.sweep(head, chunk, floats, workspace)
    backend.sweep_again(head, chunk, floats, workspace, floats.bool())


def launches(backend):
    """Yield a name after each launch."""
    for keep, bias, softcap in product([True, False], repeat=3):
        sweep(backend, keep=keep, bias=bias, softcap=softcap)
        yield f"gemm bf16 {keep=} {bias=} {softcap=}"
    for rows in (1, 128, 333):
        sweep(backend, rows=rows)
    yield "other row counts"
    sweep(backend, torch.float16)
    yield "gemm fp16"
    sweep(backend, torch.float32, bias=True, softcap=True)
    yield "float32"
    sweep(backend, width=100, bias=True, softcap=True)
    yield "unaligned"
    floats = torch.zeros(8)
    for dtype, inv_cap in ((torch.bfloat16, None), (torch.bfloat16, floats), (torch.float32, floats)):
        backend.row_pass(torch.zeros(8, 1024, dtype=dtype), RowPass(floats, floats, floats, inv_cap), dtype)
        yield f"row pass {dtype} softcap={inv_cap is not None}"
    for objective, estimator, aggregation, extra in (
        ("gspo", "k3", "seq-mean-token-mean", floats),
        ("ppo", "k3", "token-mean", floats),
        ("cispo", "k1", "token-mean", floats),
        ("sapo", "k2", "token-mean", floats),
        ("pg", "k3", "token-mean", None),
    ):
        terms = Terms(objective, aggregation, estimator, *[float("inf")] * 10)
        tokens = Tokens(floats, floats, floats, ref_logprobs=extra, rollout_logprobs=extra, entropy=extra)
        backend.segment_loss(tokens, torch.tensor([0, 8]), terms, 1.0)
        yield f"segments {objective}"


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    pretend_card(capability // 10)
    run = triton.JITFunction.run
    compiled = {}
    reported = set()

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for name in launches(gpu.TritonBackend(torch.device("cpu"))):
        new = [describe(compiled[key]) for key in compiled.keys() - reported]
        print(json.dumps({"name": name, "new": new}))
        reported |= compiled.keys()


if __name__ == "__main__":
    main(int(sys.argv[1]))
