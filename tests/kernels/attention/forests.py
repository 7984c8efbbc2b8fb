"""Forests to attend over, and dense attention in float64 to compare with."""

import torch
from hypothesis import strategies as st

TOLERANCES = {torch.float32: 3e-6, torch.bfloat16: 1e-2, torch.float16: 1.5e-3}  # relative, in the L2 norm
TENSOR_CORE_TOLERANCE = 2e-5


def forest(*trees):
    """The `ends` of trees that are written as (tokens, *children)."""
    ends = []

    def add(tokens, *children):
        start = len(ends)
        ends.extend([None] * tokens)
        for child in children:
            add(*child)
        ends[start : start + tokens] = [len(ends)] * tokens

    for tree in trees:
        add(*tree)
    return torch.tensor(ends, dtype=torch.int32)


def group(prompt, episodes, length):
    return prompt, *[(length,)] * episodes


def binary_tree(levels):
    return (1, *[binary_tree(levels - 1)] * 2) if levels else (1,)


def forests(*sizes):
    """Random forests whose nodes have these sizes."""
    tokens = st.sampled_from(sizes)
    trees = st.recursive(st.tuples(tokens), lambda tree: st.tuples(tokens, tree, tree), max_leaves=4)
    return st.lists(trees, min_size=1, max_size=3).map(lambda some: forest(*some))


def visible(ends, positions=None, window=None):
    order = torch.arange(len(ends), device=ends.device)
    seen = (order <= order[:, None]) & (order[:, None] < ends)
    if window is None:
        return seen
    positions = seen.sum(1) if positions is None else positions
    return seen & (positions[:, None] - positions < window)


def states_for(length, dtype=torch.float32, *, heads=(4, 2), sizes=(16, 16), device="cpu", grad=True):
    """Query, key and value. `heads` are the query's and the key's, and `sizes` the key's and the value's."""
    source = torch.Generator().manual_seed(length)
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    return [torch.randn(length, *shape, generator=source).to(device, dtype).requires_grad_(grad) for shape in shapes]


def dense_attention(query, key, value, seen, scale=None):
    heads = query.shape[1]
    query, key, value = (part.double().repeat_interleave(heads // part.shape[1], 1) for part in (query, key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
    weights = scores.masked_fill(~seen.to(query.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def check_attention(got, states, seen, scale=None):
    """Compare the result, and any gradients, with float64."""
    exact_states = [part.detach().double().requires_grad_() for part in states]
    want = dense_attention(*exact_states, seen, scale)
    assert got.shape == want.shape
    assert got.is_contiguous()
    pairs = {"out": (got, want)}
    if got.requires_grad:
        upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(0)).to(got)
        grads = torch.autograd.grad(got, states, upstream)
        exact_grads = torch.autograd.grad(want, exact_states, upstream.double())
        pairs |= dict(zip(("query", "key", "value"), zip(grads, exact_grads, strict=True), strict=True))
    tolerance = max(TOLERANCES[got.dtype], TENSOR_CORE_TOLERANCE if got.is_cuda else 0)
    for name, (ours, exact) in pairs.items():
        floor = 0.2 * exact.numel() ** 0.5  # where a token sees only itself, two gradients are exactly 0
        assert (ours - exact).norm() < tolerance * (exact.norm() + floor), name
