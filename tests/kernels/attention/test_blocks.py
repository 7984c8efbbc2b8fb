import tracemalloc

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from arl_kernels import plan_tree
from arl_kernels.attention.blocks import list_blocks
from tests.kernels.attention.forests import forest, forests, group, visible

EMPTY, MASKED, WHOLE = range(3)


def as_table(lists, own, other, size):
    """What the programs do with each block, as [own blocks, other blocks]."""
    table = torch.zeros(size // own, size // other, dtype=torch.long)
    for (first, first_masked, masked_end, first_run, runs_end), steps in zip(lists.programs, lists.steps, strict=True):
        assert first_masked < masked_end, "the kernels assume it"
        row = table[first // own]
        for start in lists.masked[first_masked:masked_end]:
            row[start // other] += MASKED
        for start, stop in lists.runs[first_run:runs_end]:
            assert start < stop, "the kernels assume it"
            row[start // other : stop // other] += WHOLE
        assert row.count_nonzero() == steps
    return table


@settings(max_examples=60)
@given(
    forests(1, 3, 8, 21),
    st.sampled_from([(2, 2), (4, 2), (2, 8)]),
    st.booleans(),
    st.sampled_from([None, None, 1, 9, 20]),
    st.booleans(),
)
def test_the_lists_match_the_dense_mask(ends, shape, by_keys, window, shuffles):
    queries, keys = shape
    positions = torch.randperm(len(ends), generator=torch.Generator().manual_seed(0)) if shuffles else None
    lists = list_blocks(plan_tree(ends, positions=positions, window=window), queries, keys, by_keys=by_keys)
    padding = -len(ends) % 8
    size = len(ends) + padding
    got = as_table(lists, keys, queries, size).T if by_keys else as_table(lists, queries, keys, size)

    seen = torch.nn.functional.pad(visible(ends, positions, window), (0, padding, 0, padding))
    blocks = seen.view(size // queries, queries, size // keys, keys)
    want = blocks.any((1, 3)).long() + blocks.all((1, 3))
    if window is None:
        assert torch.equal(got, want)
    else:  # a block's bounds cannot always tell
        assert ((got == want) | (got == MASKED)).all()
    assert sorted(lists.steps, reverse=True) == list(lists.steps)


def test_a_window_skips_the_blocks_beyond_it():
    plan = plan_tree(forest(group(10_000, 4, 10_000)), window=1024)
    lists = list_blocks(plan, 128, 128, by_keys=False)
    assert lists.steps.sum() * 128**2 < 1.3 * len(plan) * 1024
    assert len(lists.masked) < 4 * len(lists.programs)


def test_planning_a_million_tokens_takes_linear_memory():
    ends = forest(group(2**19, 2, 2**18))
    tracemalloc.start()
    lists = list_blocks(plan_tree(ends), 32, 32, by_keys=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lists.steps.sum() > 400 * len(ends)
    assert peak < 100 * len(ends)
