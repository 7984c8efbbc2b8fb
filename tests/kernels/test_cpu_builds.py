import ctypes
import platform
import subprocess
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from arl_kernels import LossConfig, backends, fused_policy_loss, linear_logprobs
from arl_kernels.backends import cpu, plain, spare
from tests.support.cases import ROOT
from tests.support.reference import assert_gradients_match, exact_logprobs, head_inputs, relative_error

REAL_BUILDS = list(cpu.runnable_builds()) if cpu.LIBRARY.exists() else []


@pytest.fixture(scope="module")
def emulated_avx512(tmp_path_factory):
    """The AVX-512 BF16 build's layout, with its instructions spelled out in plain arithmetic."""
    library = tmp_path_factory.mktemp("csrc") / "emulated.so"
    flags = ["-O1", "-std=c++17", "-shared", "-fPIC", "-Wno-psabi", "-DLANES=16", "-DPAIRS", "-DBUILD=emulated"]
    subprocess.run(["c++", *flags, ROOT / "csrc" / "head_simd.cpp", "-o", library], check=True)
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(library), "emulated"))


@pytest.fixture(params=[*REAL_BUILDS, pytest.param("emulated", marks=pytest.mark.heavy)])
def build(request, monkeypatch):
    if request.param == "emulated":
        emulated = request.getfixturevalue("emulated_avx512")
        monkeypatch.setattr(cpu, "selected_build", lambda: emulated)
    monkeypatch.setenv("ARL_CPU_BUILD", request.param)
    monkeypatch.setattr(cpu, "library_gemms_win", lambda _: False)
    monkeypatch.setattr(plain, "cpu_has_bf16", lambda: request.param in ("emulated", "avx512_bf16", "avx2"))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield cpu.selected_build()
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_build_matches_float64(build, dtype):
    hidden, weight, labels = head_inputs(530, 301, 1000, dtype)  # an odd width, and two bands of rows
    weight.data[0, :3] = torch.tensor([1e-7, -3e-6, 0.0])  # subnormal in float16
    options = {"bias": torch.randn(1000), "softcap": 20.0}
    got = linear_logprobs(hidden, weight, labels, entropy=True, **options)
    want = exact_logprobs(hidden, weight, labels, **options)
    assert_close(got, want, atol=2e-5, rtol=0, check_dtype=False)
    assert_gradients_match(got[0].sum(), want[0].sum(), [hidden, weight])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_each_build_adds_up_chunks_and_slabs(build, dtype, with_entropy):
    hidden, weight, labels = head_inputs(71, 70, 1631, dtype)  # the last chunk and the last slab are odd
    bias = torch.randn(1631, requires_grad=True)
    got = linear_logprobs(hidden, weight, labels, bias=bias, entropy=True, workspace_bytes=160_000)
    want = exact_logprobs(hidden, weight, labels, bias=bias)
    used = 2 if with_entropy else 1
    assert_gradients_match(sum(got[:used]).sum(), sum(want[:used]).sum(), [hidden, weight, bias])


def test_the_librarys_bf16_gemms_of_a_cpu_with_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    monkeypatch.setattr(plain, "cpu_has_bf16", lambda: True)
    hidden, weight, labels = head_inputs(40, 24, 2100, torch.bfloat16)
    got, _ = linear_logprobs(hidden, weight, labels, workspace_bytes=80_000)
    want, _ = exact_logprobs(hidden, weight, labels)
    assert_gradients_match(got.sum(), want.sum(), [hidden, weight])


def test_in_bf16_nothing_is_larger_than_the_workspace():
    hidden, weight, labels = head_inputs(512, 16, 8192, torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        linear_logprobs(hidden, weight, labels)[0].sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1.2 * 512 * 8192 * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [16, 200], ids=["one chunk", "several"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_loss_stays_within_the_documented_memory(dtype, rows, fused):
    """The weight's gradient is far larger than the budget here, so a second copy of it would show."""
    budget = 2 << 20
    hidden, weight, labels = head_inputs(rows, 1024, 2048, dtype)
    arguments = None, torch.ones(rows), torch.arange(0, rows + 1, 8), LossConfig(entropy_coef=0.1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        if fused:
            loss, _ = fused_policy_loss(hidden, weight, labels, *arguments, workspace_bytes=budget)
        else:
            loss = sum(linear_logprobs(hidden, weight, labels, entropy=True, workspace_bytes=budget)).sum()
        (3 * loss).backward()
    allocations = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocations.sort(key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in allocations))
    assert weight.nbytes < peak < budget + 4 * weight.numel() + 6 * hidden.numel()
    assert weight.grad.untyped_storage().nbytes() == weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_is_reused_only_once_it_is_dropped(monkeypatch, dtype):
    monkeypatch.setattr(spare, "SMALLEST_BYTES", 1)
    hidden, weight, labels = head_inputs(40, 16, 300, dtype)
    losses = [linear_logprobs(hidden, weight, labels.roll(shift))[0].sum() for shift in (0, 1)]  # two kept workspaces
    first, second = (torch.autograd.grad(loss, weight)[0] for loss in losses)
    for shift, gradient in enumerate((first, second)):
        (want,) = torch.autograd.grad(exact_logprobs(hidden, weight, labels.roll(shift))[0].sum(), weight)
        assert relative_error(gradient, want) < 5e-3

    dropped = first.data_ptr()
    del first
    occupant = torch.empty_like(weight)  # it would get the memory, had that been freed
    fused_policy_loss(hidden, weight, labels, None, torch.ones(40), torch.tensor([0, 40]), LossConfig())[0].backward()
    assert weight.grad.data_ptr() == dropped != occupant.data_ptr()
    cpu.release_spares()


def test_results_do_not_depend_on_threads_or_neighbours(monkeypatch):
    monkeypatch.setattr(cpu, "library_gemms_win", lambda _: False)
    hidden, weight, labels = head_inputs(600, 64, 5000)
    before = torch.get_num_threads()
    results = []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        logprobs, entropy = linear_logprobs(hidden, weight, labels, entropy=True, backend="cpu")
        results.append((logprobs, *torch.autograd.grad((logprobs + entropy).sum(), (hidden, weight))))
    assert_close(results[0], results[1], atol=0, rtol=0)
    assert torch.equal(logprobs[37:90], linear_logprobs(hidden[37:90], weight, labels[37:90], backend="cpu")[0])


def test_the_library_holds_every_instruction_set():
    assert isinstance(backends.choose("auto", torch.device("cpu")), cpu.CpuBackend)
    if platform.machine() == "x86_64":
        listing = subprocess.check_output(["objdump", "-d", cpu.LIBRARY], text=True)
        assert all(mark in listing for mark in ("vdpbf16ps", "%zmm", "%ymm"))


def test_a_build_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("ARL_CPU_BUILD", "avx1024")
    with pytest.raises(RuntimeError, match=r"ARL_CPU_BUILD is 'avx1024'.*portable"):
        linear_logprobs(*head_inputs(1))


def test_without_the_library_auto_says_so_and_cpu_raises(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "LIBRARY", tmp_path / "absent.so")
    monkeypatch.setattr(cpu, "_library", cpu._library.__wrapped__)
    monkeypatch.setattr(backends, "_fastest", backends._fastest.__wrapped__)
    with pytest.warns(UserWarning, match="slower torch backend"):
        linear_logprobs(*head_inputs(1))
    with pytest.raises(RuntimeError, match="was not built"):
        linear_logprobs(*head_inputs(1), backend="cpu")
