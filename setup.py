"""Builds csrc/ into plain shared libraries. They include no torch header, so one binary serves every torch."""

import os
import platform
import shutil
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-O3", "-std=c++17", "-ffp-contract=fast", "-fno-wrapv", "-g0", "-Wall", "-Wno-psabi", "-pthread"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
BUILDS = {"portable": ["-DLANES=4"]}
if platform.machine() == "x86_64":
    BUILDS |= {
        "avx2": ["-DLANES=8", *AVX2],
        "avx512": ["-DLANES=16", *AVX512],
        "avx512_bf16": ["-DLANES=16", "-DPAIRS", *AVX512, "-mavx512bf16"],
    }


NVCC = shutil.which("nvcc")
NVCC_FLAGS = ["-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC"]
ARCHITECTURES = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (90, 100)]


def cpu_library(name: str, source: str) -> Extension:
    """csrc/SOURCE.cpp holds its entry points, and csrc/SOURCE_simd.cpp is compiled once for each of BUILDS."""
    return Extension(
        f"arl_kernels.{name}",
        [f"csrc/{source}.cpp"],
        depends=sorted(glob("csrc/*.h") + glob("csrc/*.cpp")),
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        optional=True,
    )


# All are optional. Without those for a CPU, arl_kernels warns and uses torch there.
CPU = [
    cpu_library("libarl_cpu", "head"),
    cpu_library("libarl_cpu_layers", "layers"),
    cpu_library("libarl_cpu_tree", "tree"),
]
CUDA = Extension("arl_kernels.libarl_cuda", ["csrc/row_pass.cu"], depends=["csrc/row_pass.cuh"], optional=True)


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        if ext.name == CUDA.name:
            output = self.get_ext_fullpath(ext.name)
            self.mkpath(os.path.dirname(output))
            self.spawn([NVCC, *NVCC_FLAGS, *ARCHITECTURES, *ext.sources, "-o", output])
            return
        for name, flags in BUILDS.items():
            ext.extra_objects += self.compiler.compile(
                [ext.sources[0].replace(".cpp", "_simd.cpp")],
                output_dir=os.path.join(self.build_temp, name),
                extra_postargs=[*FLAGS, *flags, f"-DBUILD=arl_{name}"],
            )
        super().build_extension(ext)


setup(cmdclass={"build_ext": BuildLibraries}, ext_modules=[*CPU, CUDA] if NVCC else CPU)
