"""Each stage is a command with a time limit of its own, of at most 8 minutes."""

import sys
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".wheels"  # from `make gpu-wheels`
UNPACKED = WHEELS / "unpacked"
ON_GPU = torch.cuda.is_available()


class Stage(NamedTuple):
    name: str
    seconds: int
    command: list[str]


def stages(folder):
    """The stages in the order that they run. They leave their results in `folder`."""
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    benchmark = [*pytest, "benchmarks/test_head.py", "benchmarks/test_tiles.py", "--results", str(folder)]
    if not ON_GPU:
        benchmark.append("--small")
    marked = ["-m", "gpu" if ON_GPU else "no_gpu"]
    kernel_tests = "not torch-cuda" if ON_GPU else "sm90 and test_fused and gspo"
    main_job = [sys.executable, "-m", "benchmarks.gpu_check.main_job", str(folder)]
    small_case = [*pytest, "tests/kernels/test_fused.py", *marked, "-k", "triton and gspo and 120000"]
    # torch's allocator would hide a stray access inside its own large blocks.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
    return [
        Stage("build", 300, [sys.executable, "-m", "benchmarks.gpu_check.build"]),
        Stage(
            "kernels", 300, [*pytest, "tests/kernels", "--ignore=tests/kernels/attention", *marked, "-k", kernel_tests]
        ),
        Stage("attention", 480, [*pytest, "tests/kernels/attention", *marked]),
        Stage("transformers", 480, [*main_job, "transformers"]),
        Stage("megatron", 480, [*main_job, "megatron"]),
        Stage("throughput", 480, [*benchmark, "-k", "8192" if ON_GPU else "1024"]),
        Stage("attention_speed", 300, [*benchmark, "benchmarks/test_attention.py", "-k", "test_attention"]),
        Stage("learner", 480, [*benchmark, "benchmarks/test_learner.py", "-k", "test_learner"]),
        Stage("memory", 120, [*benchmark, "-k", "memory"]),
        Stage("tiles", 180, [*benchmark, "-k", "tile_sweep"]),
        Stage("profile", 120, [*benchmark, "-k", "test_profile"]),
        Stage("sanitizer", 180, [*sanitizer, *small_case] if ON_GPU else small_case),
    ]
