"""Each build of the kernels in csrc/layers.h, against float64."""

import ctypes
import subprocess
from array import array
from itertools import product

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from arl_kernels.backends import cpu, cpu_layers
from tests.support.cases import ROOT

BUILDS = list(cpu.runnable_builds()) if cpu.LIBRARY.exists() else []
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-8}  # the second is one rounding


def real_or_emulated_bfloat16():
    if "avx512_bf16" in BUILDS:
        return ("avx512_bf16", torch.bfloat16)
    return pytest.param(("emulated", torch.bfloat16), marks=pytest.mark.heavy)


EACH_BUILD = [*((name, torch.float32) for name in BUILDS), real_or_emulated_bfloat16()]


def table_of(name, dtype, library, source, tmp_path_factory):
    """The address of a build's kernels. The emulated one is compiled here, from this file of csrc/."""
    if name == "emulated":  # the same layout, with its instructions spelled out in plain arithmetic
        library = tmp_path_factory.mktemp("csrc") / "emulated.so"
        flags = ["-O1", "-std=c++17", "-shared", "-fPIC", "-Wno-psabi", "-DLANES=16", "-DPAIRS", "-DBUILD=arl_emulated"]
        subprocess.run(["c++", *flags, ROOT / "csrc" / source, "-o", library], check=True)
    table = cpu_layers.table_in(ctypes.CDLL(library), name, dtype)
    assert table is not None
    return table


@pytest.fixture(scope="module", params=EACH_BUILD, ids=str)
def kernels(request, tmp_path_factory):
    name, dtype = request.param
    table = table_of(name, dtype, cpu_layers.LIBRARY, "layers_simd.cpp", tmp_path_factory)
    return cpu_layers.Kernels(table, dtype, takes_many_rows=True)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def drawn(kernels, *shape):
    return torch.randn(shape).to(kernels.dtype)


def exact(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def check(got, want, size=1.0):
    """`size` is that of a typical entry."""
    assert_close(got.double(), want.detach(), rtol=TOLERANCES[got.dtype], atol=2e-5 * size)


def in_both_layouts(matrix):
    """By rows and by columns, each inside a larger matrix of NaN, which a stray read would spread."""
    for lines, restore in ((matrix, lambda inner: inner), (matrix.T, lambda inner: inner.T)):
        yield restore(torch.nn.functional.pad(lines, (1, 2, 1, 1), value=torch.nan)[1:-1, 1:-2])


# The last two take several blocks of panels, and several parts of the depth.
@pytest.mark.parametrize(
    ("rows", "depth", "cols"), [(1, 2, 1), (9, 67, 203), (33, 64, 48), (17, 1, 5), (150, 4100, 70), (40, 513, 1100)]
)
def test_a_product_matches_float64_in_every_layout(kernels, rows, depth, cols):
    matrices = drawn(kernels, rows, depth), drawn(kernels, depth, cols)
    want = matrices[0].double() @ matrices[1].double()
    for left, right in product(*map(in_both_layouts, matrices)):
        if kernels.dtype == torch.bfloat16 and depth % 2 and not left.stride(0) == right.stride(1) == 1:
            assert not kernels._multiplies(left, right)  # half a pair cannot be read in place
            continue
        check(kernels.product(left, right), want, depth**0.5)
        for dtype in {kernels.dtype, torch.float32}:
            before = torch.randn(rows, cols).to(dtype)
            total = before.clone()
            kernels.add_product(total, left, right)
            check(total, before + want, depth**0.5)


def test_a_product_does_not_depend_on_threads_or_neighbours(kernels, monkeypatch):
    states, weight = drawn(kernels, 300, 600), drawn(kernels, 100, 600)
    whole = kernels.product(states, weight.T)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert torch.equal(kernels.product(states, weight.T), whole)
    assert torch.equal(kernels.product(states[37:42], weight.T), whole[37:42])


def test_torch_takes_the_products_that_the_kernel_cannot(kernels):
    left, right = drawn(kernels, 6, 16)[:, ::2], drawn(kernels, 8, 5)
    assert torch.equal(kernels.product(left, right), left @ right)
    assert torch.equal(kernels.product(left[:, :0], right[:0]), left.new_zeros(6, 5))
    total = torch.ones(6, 5)
    kernels.add_product(total, left, right)
    assert_close(total, 1 + (left @ right).float())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.product(right, right)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"), [(6, 2, 64, 64), (3, 3, 21, 75), (7, 1, 4, 96), (2, 1, 4, 4)]
)
def test_attention_along_paths_matches_float64(kernels, heads, kv_heads, dim, value_dim):
    shuffled = torch.randperm(60)[:33].tolist()
    runs = [(array("i", [7]), 1), (array("i", shuffled), 3), (array("i", range(16)), 1)]
    paths = [[7], shuffled[:31], shuffled[:32], shuffled, list(range(16))]
    query = 3 * drawn(kernels, len(paths), heads, dim)
    keys = drawn(kernels, 60, kv_heads, dim)
    values = drawn(kernels, 60, kv_heads, value_dim)
    got = kernels.attend(cpu_layers.Paths(runs), query, keys, values, None)
    for row, path in enumerate(paths):
        inputs = (one.double().transpose(0, 1) for one in (query[row, None], keys[path], values[path]))
        check(got[row], scaled_dot_product_attention(*inputs, enable_gqa=True)[:, 0])


@pytest.mark.parametrize("width", [3, 70])
def test_the_norm_matches_float64(kernels, width):
    states, grad = drawn(kernels, 2, 2, 67, width)
    weight = drawn(kernels, width)
    leaves = exact(states, weight)
    want = rms_norm(leaves[0], [width], leaves[1], 0.1)
    check(kernels.norm(states, weight, 0.1), want)
    got = kernels.norm_gradients(states, weight, 0.1, grad)
    for pair in zip(got, torch.autograd.grad(want, leaves, grad.double()), strict=True):
        check(*pair)


def test_the_gate_matches_float64(kernels):
    gate, up, grad = 3 * drawn(kernels, 3, 67, 21)
    gate[0, :4] = torch.tensor([-200, -70, 70, 200])
    leaves = exact(gate, up)
    want = silu(leaves[0]) * leaves[1]
    check(kernels.gate(gate, up), want)
    wanted = (want, *torch.autograd.grad(want, leaves, grad.double()))
    for pair in zip(kernels.gate_gradients(gate, up, grad), wanted, strict=True):
        check(*pair)


@pytest.mark.parametrize("dim", [6, 40])
def test_the_rotation_matches_transformers_in_float64(kernels, dim):
    states, grad = drawn(kernels, 2, 2, 35, 3, dim)
    cos, sin = drawn(kernels, 2, 2, 35, dim // 2).repeat(1, 1, 1, 2)
    (leaf,) = exact(states)
    want, _ = apply_rotary_pos_emb(leaf, leaf, cos.double(), sin.double(), unsqueeze_dim=2)
    check(kernels.rotate(states, cos, sin), want)
    check(kernels.rotate(grad, cos, sin, backwards=True), *torch.autograd.grad(want, leaf, grad.double()))


def test_each_build_has_kernels_only_for_the_types_that_it_computes(monkeypatch):
    for name in BUILDS:
        monkeypatch.setenv("ARL_CPU_BUILD", name)
        assert cpu_layers.kernels_for(torch.float32).dtype == torch.float32
        assert (cpu_layers.kernels_for(torch.bfloat16) is not None) == (name == "avx512_bf16")
        assert cpu_layers.kernels_for(torch.float16) is None
