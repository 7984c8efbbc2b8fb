import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs, policy_loss
from tests.support.reference import head_inputs

CONFIG = LossConfig(objective="gspo", entropy_coef=0.1)
OPTIONS = {"temperature": 0.7, "workspace_bytes": 50_000}  # 16 rows fit, and 40 do not


def composed(hidden, weight, labels, advantages, cu_seqlens):
    logprobs, entropy = linear_logprobs(hidden, weight, labels, mask=labels % 3 > 0, entropy=True, **OPTIONS)
    return policy_loss(logprobs, None, advantages, cu_seqlens, CONFIG, entropy=entropy, num_tokens=2 * len(labels))[0]


def fused(hidden, weight, labels, advantages, cu_seqlens):
    return fused_policy_loss(hidden, weight, labels, None, advantages, cu_seqlens, CONFIG, **OPTIONS)[0]


def both(*arguments):
    return composed(*arguments) + fused(*arguments)


def inputs(rows):
    return *head_inputs(rows, 24, 500), torch.linspace(-1, 1, rows), torch.tensor([0, 3, rows])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "arl_kernels":
            self.calls[op] = args
        return op(*args, **kwargs or {})


@pytest.mark.heavy
def test_every_op_passes_opcheck():
    with Recorder() as recorder:
        both(*inputs(12)).backward()
    assert len(recorder.calls) == 4
    for op, args in recorder.calls.items():
        differentiable = "backward" not in op.name()
        leaves = [
            arg.detach().requires_grad_(differentiable and arg.requires_grad) if torch.is_tensor(arg) else arg
            for arg in args
        ]
        torch.library.opcheck(op, tuple(leaves))


@pytest.mark.heavy
def test_one_full_graph_serves_every_token_count():
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(both, fullgraph=True, backend=counter)
    for rows in (10, 12, 13, 40, 77):  # the second count makes the graph dynamic
        arguments = inputs(rows)
        leaves = arguments[:2]
        got = compiled(*arguments)
        want = both(*arguments)
        assert_close(got, want)
        assert_close(torch.autograd.grad(got, leaves), torch.autograd.grad(want, leaves))
    assert counter.frame_count == 2
