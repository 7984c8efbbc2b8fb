"""Each build of the kernels in csrc/tree.h, against float64, whether or not this processor would pick it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.functional import pad
from torch.testing import assert_close

from arl_kernels import plan_tree, tree_attention
from arl_kernels.attention import cpu_flash
from arl_kernels.attention.cpu_flash import faster_kernels
from arl_kernels.backends import cpu_layers
from tests.kernels.attention.forests import binary_tree, check_attention, forest, forests, group, states_for, visible
from tests.kernels.test_cpu_layers import BUILDS, EACH_BUILD, table_of
from tests.support.reference import relative_error

ENDS = forest((70, (67,), (3, binary_tree(3)), (40,)), (1,), (9,))


@pytest.fixture(scope="module", params=EACH_BUILD, ids=str)
def dtype(request, tmp_path_factory):
    """Makes tree_attention run one build, and returns the dtype that it takes."""
    name, dtype = request.param
    kernels = table_of(name, dtype, cpu_flash.LIBRARY, "tree_simd.cpp", tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_flash, "faster_kernels", {dtype: kernels}.get)
        yield dtype


def results(states, ends, **options):
    out = tree_attention(*states, ends, **options)
    return out, *torch.autograd.grad(out, states, torch.ones_like(out))


@given(forests(1, 2, 7, 60), st.sampled_from([(1, 1), (3, 1), (4, 2)]), st.sampled_from([None, None, 1, 5, 70]))
def test_it_matches_float64(dtype, ends, heads, window):
    states = states_for(len(ends), dtype, heads=heads)
    got = tree_attention(*states, ends, scale=0.3, window=window)
    check_attention(got, states, visible(ends, window=window), 0.3)


@pytest.mark.parametrize("sizes", [(1, 1), (4, 8), (21, 75), (32, 32), (64, 64), (192, 128), (112, 256)], ids=str)
def test_any_head_size_is_read_in_place_and_no_further(dtype, sizes):
    states = states_for(len(ENDS), dtype, heads=(3, 1), sizes=sizes)
    among_nan = [pad(part, (1,) * 6, value=torch.nan)[1:-1, 1:-1, 1:-1] for part in states]
    check_attention(tree_attention(*among_nan, ENDS), states, visible(ENDS))


@pytest.mark.parametrize("length", [1, 64, 65])
def test_a_group_may_be_wider_than_a_block(dtype, length):
    ends = forest((length,))
    states = states_for(length, dtype, heads=(71, 1))
    check_attention(tree_attention(*states, ends), states, visible(ends))


def test_a_window_counts_in_positions_of_any_order(dtype):
    positions = torch.randint(2**30, (len(ENDS),), generator=torch.Generator().manual_seed(0))
    states = states_for(len(ENDS), dtype)
    for window in (None, 2**27, 2**31):
        got = tree_attention(*states, ENDS, positions=positions, window=window)
        check_attention(got, states, visible(ENDS, positions, window))


def test_large_scores_do_not_overflow_and_nan_shows(dtype):
    query, _, _ = states = states_for(len(ENDS), dtype, grad=False)
    check_attention(tree_attention(*states, ENDS, scale=1e6), states, visible(ENDS), 1e6)
    query[100, 1, 0] = torch.nan
    assert tree_attention(*states, ENDS).isnan().any(2).nonzero().tolist() == [[100, 1]]


@pytest.mark.parametrize("threads", [3, 11])
def test_threads_change_only_the_rounding_of_the_keys_sums(dtype, threads, monkeypatch):
    states = states_for(len(ENDS), dtype, heads=(6, 2))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = results(states, ENDS)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    together = results(states, ENDS)
    assert_close(together[:2], alone[:2], rtol=0, atol=0)
    assert_close(results(states, ENDS), together, rtol=0, atol=0)
    check_attention(tree_attention(*states, ENDS), states, visible(ENDS))


def test_a_prompts_gradient_does_not_drift_however_many_tokens_see_it(dtype):
    plan = plan_tree(forest(group(64, 200, 64)))
    states = states_for(len(plan), dtype, heads=(1, 1))
    *_, got = results(states, plan)
    *_, want = results([part.detach().double().requires_grad_() for part in states], plan)
    assert relative_error(got[:64], want[:64]) < (1e-6 if dtype == torch.float32 else 3e-3)


def test_it_takes_tensors_that_only_wrap_their_memory(dtype):
    states = states_for(len(ENDS), dtype)
    out, *want = results(states, ENDS)
    wrapped_grad = AsyncCollectiveTensor(torch.ones_like(out))
    assert_close(torch.autograd.grad(tree_attention(*states, ENDS), states, wrapped_grad), want, rtol=0, atol=0)
    wrapped = [AsyncCollectiveTensor(part.detach()) for part in states]
    check_attention(tree_attention(*wrapped, ENDS), states, visible(ENDS))


def test_it_is_picked_only_where_it_is_faster(monkeypatch, tmp_path):
    for name in BUILDS:
        monkeypatch.setenv("ARL_CPU_BUILD", name)
        is_faster = name.startswith("avx512") and cpu_layers._library().arl_is_amd()
        assert (faster_kernels(torch.float32) is not None) == is_faster
        assert (faster_kernels(torch.bfloat16) is not None) == (is_faster and name == "avx512_bf16")
        assert faster_kernels(torch.float16) is faster_kernels(torch.float64) is None
    monkeypatch.setattr(cpu_flash, "LIBRARY", tmp_path / "absent.so")
    assert faster_kernels(torch.float32) is None
