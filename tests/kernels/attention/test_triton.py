import json

import pytest
import torch

from arl_kernels import tree_attention
from arl_kernels.attention import gpu
from tests.kernels.attention.forests import binary_tree, check_attention, forest, group, states_for, visible
from tests.support.processes import python
from tests.support.triton_on_cpu import pretend_card

pytestmark = pytest.mark.heavy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Even in blocks of 128 it has whole ones, empty ones, and a last one that is partial.
BRANCHED = forest((135, (125, binary_tree(1)), (3,)), (5,))
SMALL = forest((40, (3,), (30,)), (2,))
HEAD_SIZES = [(32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (40, 72)]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def nan_buffers(monkeypatch):
    """Exposes a missed store."""

    def full_of_nan(like, *shape, **options):
        buffer = like.new_zeros(*shape, **options)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", full_of_nan)


def check(ends, dtype, sizes, window=None, heads=(2, 1)):
    states = states_for(len(ends), dtype, heads=heads, sizes=sizes, device=DEVICE)
    got = tree_attention(*states, ends, window=window, backend="triton")
    check_attention(got, states, visible(ends, window=window))


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("major", "ends", "dtype", "sizes", "window"),
    [
        (9, BRANCHED, torch.bfloat16, (80, 32), None),
        (8, BRANCHED, torch.float16, (32, 32), 200),
        (10, SMALL, torch.float32, (24, 40), None),
    ],
)
def test_the_interpreter_matches_float64(major, ends, dtype, sizes, window, monkeypatch):
    pretend_card(major, monkeypatch.setattr)
    check(ends, dtype, sizes, window)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("sizes", HEAD_SIZES)
@pytest.mark.parametrize(("major", "dtype"), [(8, DTYPES[0]), (9, DTYPES[1]), (10, DTYPES[0]), (8, DTYPES[2])])
def test_every_tile_matches_float64_in_the_interpreter(major, dtype, sizes, monkeypatch):
    pretend_card(major, monkeypatch.setattr)
    check(SMALL if dtype == torch.float32 else BRANCHED, dtype, sizes, heads=(1, 1))


@pytest.mark.no_gpu
@pytest.mark.parametrize("part_heads", [2, 4])
def test_a_group_of_heads_may_be_split_in_any_way(part_heads, monkeypatch):
    monkeypatch.setattr(gpu._Launcher, "_heads_in_a_part", lambda *_: part_heads)
    check(forest(group(5, 2, 4)), torch.float32, (16, 16), heads=(8, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes", "window"),
    [
        *[(torch.bfloat16, sizes, None) for sizes in HEAD_SIZES],
        (torch.bfloat16, (128, 128), 300),
        (torch.float16, (128, 128), None),
        (torch.float32, (64, 64), 300),
        (torch.float32, (256, 256), None),
    ],
)
def test_a_gpu_matches_float64(dtype, sizes, window):
    for ends in (BRANCHED, forest(group(1000, 4, 333), (30, binary_tree(7)))):
        check(ends, dtype, sizes, window, heads=(4, 2))


@pytest.mark.gpu
def test_a_gpu_gives_the_same_bits_every_time():
    ends = forest(group(1000, 8, 1024))
    states = states_for(len(ends), torch.bfloat16, heads=(16, 8), sizes=(128, 128), device="cuda")

    def results():
        out = tree_attention(*states, ends, backend="triton")
        return out, *torch.autograd.grad(out, states, states[0].detach())

    first = results()
    for _ in range(5):
        assert all(map(torch.equal, first, results()))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("strides", [(2**23, 16), (16, 2**30)], ids=["tokens", "heads"])
def test_offsets_past_two_billion_elements(device, strides):
    """The host commits only the pages that are touched."""
    length, heads = (260, 1) if strides[0] > strides[1] else (5, 3)
    storage = torch.empty(2**31 + 2**25, dtype=torch.float16, device=device)
    states = states_for(length, torch.float16, heads=(heads, heads), device=device, grad=False)
    far = [
        storage.as_strided(part.shape, (*strides, 1), 1024 * number).copy_(part).requires_grad_()
        for number, part in enumerate(states)
    ]
    assert all(gpu._aligned(part) is part for part in far)
    ends = forest(*[(length // 5,)] * 5)
    check_attention(tree_attention(*far, ends, backend="triton"), far, visible(ends))


def check_compilation(capability, cases):
    shared_kib = {80: 163, 86: 99, 90: 227, 100: 227}[capability]
    output = python("-m", "tests.kernels.attention.compile_for_gpu", capability, *cases).stdout
    results = {line["name"]: line["new"] for line in map(json.loads, output.splitlines())}
    for case in cases:
        assert results[f"{case} on other forests"] == [], "another token count must compile nothing"
        assert len(results[case]) == 3
        is_float32 = case.startswith("float32")
        for kernel in results[case]:
            assert kernel["shared"] <= shared_kib * 1024, (case, kernel)
            assert kernel["tensor_memory"] <= 512, (case, kernel)
            assert kernel["spilled"] <= (1024 if is_float32 else 512), (case, kernel)
            assert "atomic" not in kernel["instructions"], (case, kernel)
            assert not kernel["serialized"], (case, kernel)
            needed = {90: {"wgmma", "tma"}, 100: {"tcgen05", "tma"}}.get(capability, {"mma.sync", "cp.async"})
            assert ({"mma.sync"} if is_float32 else needed) <= set(kernel["instructions"]), (case, kernel)


def test_the_kernels_compile_once_for_hopper():
    check_compilation(90, ["bfloat16:128:128"])


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90, 100])
def test_the_kernels_fit_each_card(capability):
    """Each tile is at its widest head and with a window, where it needs the most."""
    widest = [f"{dtype}:{size}:{size}:100" for dtype in ("bfloat16", "float32") for size in (64, 128, 256)]
    check_compilation(capability, [*widest, "float16:32:32", "float16:80:80", "bfloat16:192:128"])
