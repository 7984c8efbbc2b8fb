import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arl_kernels import plan_tree, tree_attention
from arl_kernels.attention import cpu_flash
from arl_kernels.attention.cpu_tiles import strips_of
from tests.kernels.attention.forests import binary_tree, check_attention, forest, forests, group, states_for, visible
from tests.support.reference import relative_error


@pytest.fixture(scope="module", autouse=True)
def only_tiles():
    """test_cpu_flash.py covers the C++ kernel, which would take their place on some processors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_flash, "faster_kernels", lambda _dtype: None)
        yield


@given(
    forests(1, 2, 7, 60),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([16, 8, 24]),
    st.sampled_from([None, None, 1, 5, 70]),
)
def test_it_matches_float64(ends, dtype, value_size, window):
    states = states_for(len(ends), dtype, sizes=(16, value_size))
    got = tree_attention(*states, ends, scale=0.3, window=window)
    check_attention(got, states, visible(ends, window=window), 0.3)


@pytest.mark.parametrize("window", [100, 400])
def test_a_window_over_long_branches_matches_float64(window):
    ends = forest((300, (400,), (3, (2,), (1,)), (200,)))
    states = states_for(len(ends), heads=(2, 1))
    check_attention(tree_attention(*states, ends, window=window), states, visible(ends, window=window))


def tiles_and_pairs(ends, window=None):
    strips = strips_of(plan_tree(ends, window=window))
    sized = [(tile, keys.stop - keys.start) for keys, tiles in strips for tile in tiles]
    return [tile for tile, _ in sized], [keys * (tile.queries.stop - tile.queries.start) for tile, keys in sized]


def test_tiles_cover_little_but_the_pairs_that_attend():
    tiles, _ = tiles_and_pairs(forest(*[group(300, 8, 500)] * 10))
    assert [tile.masked for tile in tiles] == [False] * 110  # three for each prompt

    ends = forest((30, binary_tree(12)))
    tiles, pairs = tiles_and_pairs(ends)
    assert len(tiles) < len(ends) / 32  # of 8,191 nodes
    assert sum(pairs) < len(ends) ** 2 / 40

    ends = forest(group(10_000, 4, 10_000))
    _, pairs = tiles_and_pairs(ends, window=2000)
    assert sum(pairs) < 1.2 * len(ends) * 2000


def test_a_mask_stays_small():
    trunk_with_leaves = torch.arange(1, 5001)
    trunk_with_leaves[::2] = 5000
    _, pairs = tiles_and_pairs(trunk_with_leaves)
    assert max(pairs) <= 256 * 2048


def test_a_prompts_gradient_does_not_drift_in_bf16_however_many_tokens_see_it():
    ends = forest(group(64, 160, 160))
    states = states_for(len(ends), torch.bfloat16, heads=(1, 1))
    widened = [part.detach().float().requires_grad_() for part in states]
    got, want = (torch.autograd.grad(tree_attention(*one, ends).sum(), one[2])[0] for one in (states, widened))
    assert relative_error(got[:64], want[:64]) < 4e-3


def test_a_lone_sequence_has_no_second_derivative_either():
    states = states_for(9)
    (grad,) = torch.autograd.grad(tree_attention(*states, forest((9,))).sum(), states[0], create_graph=True)
    with pytest.raises(RuntimeError, match="derivative"):
        grad.sum().backward()
