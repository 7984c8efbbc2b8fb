"""A CUDA device that computes nothing large. It counts memory, and refuses a tensor on the wrong device.

`python -m tests.support.fake_gpu LIBRARY MODULE ...` runs a module with torch ready for `device.install`.
"""

import importlib.util
import subprocess
from pathlib import Path


def build_library(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source, library = Path(__file__).with_name("device.cpp"), folder / "libfake_gpu.so"
    linking = f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{torch / 'include'}", source, *linking, "-o", library], check=True
    )
    return library
