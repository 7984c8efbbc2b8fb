"""What a model asks of its attention, under every backend."""

import re
from functools import partial

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from arl_kernels import plan_tree, tree_attention
from tests.kernels.attention.forests import check_attention, forest, group, states_for, visible
from tests.support.cases import ROOT

ENDS = forest(group(5, 2, 4), (3,))
SEEN = visible(ENDS)


@pytest.fixture
def attend(target):
    return partial(tree_attention, ends=plan_tree(ENDS, device=target.device), backend=target.backend)


@pytest.fixture
def states(target):
    return states_for(len(ENDS), heads=(2, 1), device=target.device)


@pytest.mark.parametrize("length", [0, 1])
def test_no_token_and_one_token(target, length):
    query, key, value = states = states_for(length, heads=(2, 1), sizes=(16, 32), device=target.device)
    out = tree_attention(*states, torch.ones(length, dtype=torch.int32), backend=target.backend)
    assert_close(out, value.expand(length, 2, 32))
    out.sum().backward()
    assert_close(value.grad, torch.full_like(value, 2))
    assert_close((query.grad, key.grad), (torch.zeros_like(query), torch.zeros_like(key)))


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda kept: kept):
        return function(*inputs), {tensor.data_ptr() for tensor in saved}


def test_views_of_one_projection_are_not_copied(attend, target):
    """Megatron cuts the three out of one tensor, and Transformers may hold each by head."""
    query, key, _ = torch.randn(len(ENDS), 2, 48, device=target.device, requires_grad=True).split(16, dim=2)
    value = torch.randn(2, len(ENDS), 16, device=target.device, requires_grad=True).transpose(0, 1)
    out, saved = saved_by(attend, query, key, value)
    check_attention(out, [query, key, value], SEEN)
    if target.backend != "flex":
        assert {query.data_ptr(), key.data_ptr(), value.data_ptr()} <= saved


def test_any_other_layout_works(attend, target):
    leaf = partial(torch.randn, device=target.device, requires_grad=True)
    states = [leaf(16, 2, len(ENDS)).permute(2, 1, 0), leaf(len(ENDS), 2, 17)[..., 1:], leaf(len(ENDS), 1, 16)]
    states[2] = states[2].expand(-1, 2, -1)
    check_attention(attend(*states), states, SEEN)


def test_a_window_counts_in_the_positions_that_are_given(states, target):
    positions = torch.tensor([7, 8, 9, 12, 13, 14, 15, 11, 30, 20, 21, 22, 23, 0, -1, 5])
    out = tree_attention(*states, ENDS, positions=positions, window=4, backend=target.backend)
    check_attention(out, states, visible(ENDS, positions, 4))


def test_large_scores_do_not_overflow(attend, states):
    with torch.no_grad():
        check_attention(attend(*states, scale=1e4), states, SEEN, 1e4)


def test_autocast_casts_all_three(attend, states, target):
    query, key, value = (part.detach().bfloat16().float().requires_grad_() for part in states)
    mixed = [query, key, value.bfloat16()]
    with torch.autocast(target.device, torch.bfloat16):
        out = attend(*mixed)
    assert out.dtype == torch.bfloat16
    check_attention(out, mixed, SEEN)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_bits(attend, states, reentrant):
    checkpoint(attend, *states, use_reentrant=reentrant).square().sum().backward()
    want = torch.autograd.grad(attend(*states).square().sum(), states)
    assert_close([part.grad for part in states], list(want), rtol=0, atol=0)


def test_one_plan_serves_inference_and_then_training_in_another_dtype(attend, states, target):
    with torch.inference_mode():
        attend(*states_for(len(ENDS), torch.bfloat16, heads=(1, 1), device=target.device, grad=False))
    check_attention(attend(*states), states, SEEN)


def test_a_plan_comes_whole_through_fsdps_cast_of_a_layers_inputs():
    plan = plan_tree(ENDS)
    assert _apply_to_tensors(torch.Tensor.bfloat16, {"plan": plan})["plan"] is plan


def test_a_second_derivative_raises(attend, states):
    def differentiate_twice():
        (grad,) = torch.autograd.grad(attend(*states).square().sum(), states[0], create_graph=True)
        grad.sum().backward()

    with pytest.raises(RuntimeError, match=r"no second derivative|double backward|create_graph"):
        differentiate_twice()


@pytest.mark.heavy
def test_torch_compile_goes_around_it_and_no_forest_costs_a_compilation(target):
    graphs = []

    def count(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    def layer(query, key, value, plan):
        return tree_attention(query / 2, key, value, plan, backend=target.backend) * 1

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=count, dynamic=True)
    for ends in (forest(group(3, 2, 4)), forest((7,), (6,))):
        states = states_for(len(ends), heads=(2, 1), device=target.device)
        check_attention(compiled(*states, plan_tree(ends, device=target.device)), states, visible(ends), 1 / 8)
    assert len(graphs) == 2, "one before it, and one after"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "flex"])
def test_the_host_never_waits_for_the_gpu(backend):
    states = states_for(len(ENDS), heads=(2, 1), device="cuda")

    def one_pass():
        tree_attention(*states, plan_tree(ENDS, device="cuda"), backend=backend).sum().backward()

    one_pass()  # it compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        one_pass()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.heavy
def test_the_examples_in_the_docs_run():
    """They end in comparisons with attention over each sequence on its own."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "attention.md").read_text(), re.DOTALL)
    assert sum("assert_close" in example for example in examples) == 2
    exec("\n".join(examples), {})
