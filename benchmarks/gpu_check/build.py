"""Builds the libraries that the checkout lacks. setup.py only warns when a compiler fails."""

import subprocess
import sys

from arl_kernels.backends import cpu
from arl_kernels.backends.gpu import library_gemm
from benchmarks.gpu_check.stages import ON_GPU

if __name__ == "__main__":
    wanted = [cpu.LIBRARY, library_gemm.LIBRARY] if ON_GPU else [cpu.LIBRARY]
    if not all(library.exists() for library in wanted):
        subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace", "--parallel", "2"], check=True)
    for library in wanted:
        if not library.exists():
            sys.exit(f"{library.name} was not built. It needs a C++ compiler, and on a GPU nvcc 12.8 or later on PATH.")
