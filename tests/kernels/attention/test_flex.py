import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from arl_kernels import plan_tree, tree_attention
from arl_kernels.attention import flex
from tests.kernels.attention.forests import check_attention, forest, group, states_for, visible


@pytest.mark.parametrize(
    ("ends", "window"),
    [(forest(group(400, 3, 150), group(300, 3, 150), group(2, 40, 3)), None), (forest(group(512, 2, 512)), 300)],
)
def test_the_block_mask_is_the_one_that_torch_derives_from_every_pair(ends, window):
    got = flex.block_mask_of(plan_tree(ends, window=window))
    size = got.seq_lengths[0]
    dense = torch.block_diag(visible(ends, window=window), torch.eye(size - len(ends), dtype=torch.bool))
    want = create_block_mask(lambda b, h, q, k: dense[q, k], None, None, size, size, "cpu")
    order = torch.arange(size)
    assert_close(got.mask_mod(0, 0, order[:, None], order), dense)
    for kind in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{kind}_num_blocks", f"{kind}_indices"):
            assert_close(getattr(got, name), getattr(want, name))
    assert got.full_kv_num_blocks.any()


@pytest.mark.parametrize(
    ("device", "dtype", "window"),
    [
        pytest.param("cpu", torch.float32, 200, marks=pytest.mark.heavy),  # where it has no backward pass
        pytest.param("cpu", torch.float32, None, marks=pytest.mark.slow),
        pytest.param("cuda", torch.float32, None, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, None, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 200, marks=pytest.mark.gpu),
    ],
)
def test_it_matches_float64(device, dtype, window):
    """On a GPU there are more lengths than torch would compile for, one by one."""
    for prompt in range(1, 1500, 130) if device == "cuda" else [300]:
        ends = forest(*[group(prompt, 3, prompt // 2 + 1)] * 2)
        states = states_for(len(ends), dtype, device=device, grad=device == "cuda")
        got = tree_attention(*states, ends, scale=0.3, window=window, backend="flex")
        check_attention(got, states, visible(ends, window=window), 0.3)
