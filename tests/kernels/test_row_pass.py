"""The library GEMM with the CUDA row pass."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from arl_kernels import linear_logprobs
from arl_kernels.backends.gpu import library_gemm
from tests.support.cases import ROOT
from tests.support.reference import assert_gradients_match, exact_logprobs, head_inputs
from tests.support.triton_on_cpu import pretend_card

# setup.py's own command, without the CPU library, which takes far longer and which every install builds.
BUILD_CUDA_ALONE = """
import sys, setuptools
from distutils.core import run_setup

project = run_setup("setup.py", sys.argv[1:], stop_after="commandline")
project.ext_modules = [module for module in project.ext_modules if module.name.endswith("cuda")]
project.run_commands()
"""


@pytest.fixture(scope="module")
def emulated_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("csrc") / "emulated.so"
    source = Path(__file__).with_name("emulated_row_pass.cpp")
    subprocess.run(["c++", "-O1", "-std=c++20", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)
    return library


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("ARL_GPU_FORWARD", "library")
    if request.param == "cpu":
        pretend_card(9, monkeypatch.setattr)
        monkeypatch.setattr(library_gemm, "LIBRARY", request.getfixturevalue("emulated_library"))
    load = Mock(wraps=library_gemm._library.__wrapped__)
    monkeypatch.setattr(library_gemm, "_library", load)
    yield request.param
    assert load.called


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("spread", "extras"), [(3.0, False), (3.0, True), (40.0, False)])
def test_matches_float64(device, dtype, spread, extras):
    hidden, weight, labels = head_inputs(20, 24, 1031, dtype, spread, device)
    options = {}
    if extras:
        options = {"bias": torch.randn(1031, device=device), "softcap": 5.0, "logit_scale": 0.7, "temperature": 0.8}
    got = linear_logprobs(hidden, weight, labels, entropy=True, backend="triton", **options)
    want = exact_logprobs(hidden, weight, labels, **options)
    assert_close(got, want, atol=2e-5 * spread / 3, rtol=0, check_dtype=False)
    assert_gradients_match(got[0].sum(), want[0].sum(), [hidden, weight], 1e-4 if dtype == torch.float32 else None)
    with torch.no_grad():
        assert torch.equal(linear_logprobs(hidden, weight, labels, backend="triton", **options)[0], got[0])


@pytest.mark.heavy
def test_setup_builds_it_for_hopper_and_blackwell_without_spills(tmp_path):
    from_pip = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13"
    variables = {
        "NVCC_APPEND_FLAGS": f"--resource-usage -L{from_pip / 'lib'}",
        "PATH": f"{os.environ['PATH']}:{from_pip / 'bin'}",
    }
    assert shutil.which("nvcc", path=variables["PATH"]), "nvcc is missing. `make test` installs it."
    command = [sys.executable, "-c", BUILD_CUDA_ALONE, "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, text=True, capture_output=True, check=True)
    output = result.stdout + result.stderr
    assert (tmp_path / "arl_kernels" / "libarl_cuda.so").exists(), output
    assert all(f"for '{architecture}'" in output for architecture in ("sm_90", "sm_100"))
    assert output.count("0 bytes stack frame, 0 bytes spill stores") == 2
