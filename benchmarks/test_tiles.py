"""The GPU forward's tile shapes, and the library GEMM with the CUDA row pass: `pytest benchmarks/ -k tile_sweep`.

Put a winner in arl_kernels/backends/gpu/tiles.py, and check it with tests/kernels/test_compile_for_gpu.py.
Without a GPU the same code runs in Triton's interpreter, as a rehearsal.
"""

from statistics import median

import pytest
import torch

from arl_kernels import linear_logprobs
from benchmarks.meters import MIB, interleaved, peak_bytes
from benchmarks.problem import DEVICE, Problem, Shape
from tests.support import triton_on_cpu

BARE = "one bare GEMM"
# Rows, columns, depth, warps and stages.
TILES = [
    (128, 256, 64, 8, 3),
    (128, 256, 32, 8, 5),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 8, 4),
    (128, 128, 64, 4, 4),
    (128, 128, 128, 8, 3),
    (128, 128, 32, 8, 4),
]


@pytest.mark.by_name
def test_tile_sweep(report, monkeypatch):
    if DEVICE == "cpu":
        triton_on_cpu.install()
        triton_on_cpu.pretend_card(9, monkeypatch.setattr)
    from triton.runtime import OutOfResources

    from arl_kernels.backends import gpu
    from arl_kernels.backends.gpu import library_gemm

    sizes = (2048, 2560, 151936) if DEVICE == "cuda" else (128, 64, 512)
    problem = Problem(Shape(*sizes, torch.bfloat16))
    hidden = problem.hidden
    weight = problem.weight
    want, _ = linear_logprobs(hidden.detach(), weight.detach(), problem.labels, backend="torch")

    def forward(tile, kind="triton"):
        def run():
            monkeypatch.setattr(gpu, "choose_tile", lambda *_, **__: gpu.Tile(*tile))
            monkeypatch.setenv("ARL_GPU_FORWARD", kind)
            return linear_logprobs(hidden, weight, problem.labels, backend="triton")[0]

        return run

    runs = {"{}x{}x{}, {} warps, {} stages".format(*tile): forward(tile) for tile in TILES}
    if DEVICE == "cuda" and library_gemm.LIBRARY.exists():
        runs["library GEMM + row pass"] = forward(TILES[-1], "library")
    errors = {}
    for name, run in list(runs.items()):
        try:
            errors[name] = (run() - want).abs().max().item()
        except OutOfResources:
            del runs[name]
    logits = hidden.new_empty(len(hidden), len(weight))
    runs[BARE] = lambda: torch.mm(hidden.detach(), weight.detach().T, out=logits)
    took = {name: median(times) for name, times in interleaved(runs).items()}
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    peaks[BARE] += logits.nbytes
    rows = [
        {
            "tile": name,
            "ms": 1e3 * took[name],
            "peak MiB": peaks[name] / MIB,
            "× bare": took[name] / took[BARE],
            "error": errors.get(name),
        }
        for name in sorted(took, key=took.get)
    ]
    report.add("tiles", f"Forward with a kept workspace: {problem.shape}", rows)
    assert max(errors.values()) < 2e-4
