import itertools
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from arl_kernels import plan_tree, tree_attention
from arl_kernels.attention import backend_for
from tests.kernels.attention.forests import forest, group, states_for, visible

ENDS = torch.tensor([4, 4, 3, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ends": [4, 4, 3, 4]}, "ends is a list, but must be a tensor"),
        ({"ends": ENDS.float()}, "ends is torch.float32"),
        ({"ends": ENDS[None]}, r"ends is \(1, 4\)"),
        ({"ends": ENDS.to("meta")}, "ends is on the meta device"),
        ({"ends": torch.tensor([4, 4, 2, 4])}, r"ends\[2\] is 2, but must be from 3 to 4"),
        ({"ends": torch.tensor([4, 5, 3, 4])}, r"ends\[1\] is 5, but must be from 2 to 4"),
        ({"ends": torch.tensor([4, 3, 4, 4])}, r"ends is no tree: token 2 attends to token 1, but ends\[2\] is 4"),
        ({"ends": torch.tensor([3, 3, 3])}, "ends is for 3 tokens, but query"),
        ({"ends": plan_tree(torch.tensor([3, 3, 3]))}, "ends is for 3 tokens, but query"),
        ({"ends": plan_tree(ENDS, device="cuda:1")}, "ends is a plan for cuda:1, but query is on cpu"),
        ({"ends": plan_tree(ENDS), "window": 2}, "Pass window to plan_tree"),
        ({"ends": plan_tree(ENDS), "positions": ENDS}, "Pass positions to plan_tree"),
        ({"query": None}, "query is a NoneType"),
        ({"query": torch.zeros(1, 4, 4, 16)}, r"query is \(1, 4, 4, 16\), but must be \[tokens, heads, head size\]"),
        ({"query": torch.zeros(4, 3, 16)}, "query has 3 heads, which is no multiple of the 2 that key has"),
        ({"query": torch.zeros(4, 4, 16).long()}, "query is torch.int64"),
        ({"key": torch.zeros(4, 0, 16)}, r"key is \(4, 0, 16\)"),
        ({"key": torch.zeros(5, 2, 16)}, r"key is \(5, 2, 16\), but must be \[4, heads, 16\]"),
        ({"key": torch.zeros(4, 2, 8)}, r"key is \(4, 2, 8\), but must be \[4, heads, 16\]"),
        ({"key": torch.zeros(4, 2, 16, device="meta")}, "key is on meta, but query is on cpu"),
        ({"value": torch.zeros(4, 1, 16)}, r"value is \(4, 1, 16\), but must be \[4, 2, head size\]"),
        ({"value": torch.zeros(4, 2, 16).half()}, "value is torch.float16, but query is torch.float32"),
        ({"positions": torch.arange(3)}, "positions has 3 entries, but ends has 4"),
        ({"positions": torch.zeros(4)}, "positions is torch.float32"),
        ({"positions": torch.arange(4) << 30}, "positions has entries that lie 3221225472 apart"),
        ({"window": 0}, "window is 0"),
        ({"window": 2.5}, "window is 2.5"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"scale": 0}, "scale is 0"),
        ({"scale": torch.ones(())}, "scale is a Tensor"),
        ({"backend": "torch"}, "backend is 'torch', but must be one of"),
        ({"backend": "flex"}, "backend is 'flex', but FlexAttention has no backward pass on a CPU"),
        pytest.param(
            {"backend": "triton", "value": torch.zeros(4, 2, 272)},
            "value has heads of size 272, but backend 'triton' takes at most 256",
            marks=pytest.mark.no_gpu,
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = dict(zip(("query", "key", "value"), states_for(4), strict=True)) | {"ends": ENDS}
    with pytest.raises((ValueError, TypeError), match=message):
        tree_attention(**arguments | changes)


def test_exactly_the_forests_are_accepted():
    """Of every `ends` for six tokens. In a forest, whoever sees a token also sees all that this token sees."""
    accepted = 0
    for values in itertools.product(*(range(token + 1, 7) for token in range(6))):
        ends = torch.tensor(values)
        seen = visible(ends).long()
        if torch.equal((seen @ seen).bool(), seen.bool()):
            assert plan_tree(ends).positions.tolist() == (seen.sum(1) - 1).tolist()
            accepted += 1
        else:
            with pytest.raises(ValueError, match="ends is no tree"):
                plan_tree(ends)
    assert accepted == 132  # the Catalan number


def test_a_plan_keeps_its_own_copy():
    ends = ENDS.long()
    plan = plan_tree(ends)
    ends.zero_()
    assert plan.ends.tolist() == ENDS.tolist()


def test_auto_is_resolved_and_a_backend_that_cannot_run_raises(monkeypatch):
    assert (backend_for("cpu", "auto"), backend_for("cuda:0", "auto")) == ("cpu", "flex")
    with pytest.raises(ValueError, match="backend is 'cpu', but the tensors are on cuda:0"):
        backend_for("cuda:0", "cpu")
    with pytest.raises(ValueError, match="No backend of tree_attention runs on meta"):
        backend_for("meta", "auto")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="backend is 'triton', but the tensors are on cpu"):
        backend_for("cpu", "triton")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RuntimeError, match="needs Triton, which is not installed"):
        backend_for("cpu", "triton")


def test_a_real_forest_can_be_planned_among_fake_tensors():
    ends = forest(group(30, 2, 10))
    with FakeTensorMode():
        states = torch.empty(50, 4, 16, requires_grad=True)
        tree_attention(states, states, states, plan_tree(ends, window=5)).sum().backward()
    assert states.grad.shape == (50, 4, 16)
