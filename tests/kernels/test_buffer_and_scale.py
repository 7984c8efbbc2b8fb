"""`weight_grad` and `loss_scale`: a gradient is right, or the call raises."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs
from arl_kernels.gradients import round_halves
from tests.support.reference import exact_logprobs, exact_loss, head_inputs, relative_error

BOUNDS = [0, 3, 10, 24]
VOCAB = 71
PADDED = 75
CONFIG = LossConfig(objective="gspo", entropy_coef=0.1)
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 5e-3, torch.float16: 5e-3}


class Case:
    """A padded vocabulary, and a budget that takes several chunks."""

    def __init__(self, dtype=torch.float32, device="cpu", backend="auto"):
        self.hidden, self.weight, labels = head_inputs(24, 16, PADDED, dtype, device=device)
        self.labels = labels % VOCAB
        self.bias = torch.randn(PADDED, device=device, dtype=dtype, requires_grad=True)
        self.leaves = self.hidden, self.weight, self.bias
        self.advantages = torch.randn(24, device=device)
        self.options = {"bias": self.bias, "vocab_size": VOCAB, "workspace_bytes": 6000, "backend": backend}
        self.buffer = torch.zeros(PADDED, 16, device=device)

    def loss(self, **options):
        arguments = self.labels.cpu(), None, self.advantages, torch.tensor(BOUNDS), CONFIG
        return fused_policy_loss(self.hidden, self.weight, *arguments, **self.options, **options)[0]

    def exact(self):
        return exact_logprobs(self.hidden, self.weight[:VOCAB], self.labels, bias=self.bias[:VOCAB])

    def exact_loss(self):
        logprobs, entropy = self.exact()
        return exact_loss(logprobs, logprobs.detach(), self.advantages, BOUNDS, CONFIG, entropy=entropy)

    def check(self, got, exact_output):
        for gradient, want in zip(got, torch.autograd.grad(exact_output, self.leaves), strict=True):
            assert relative_error(gradient, want) < TOLERANCES[self.hidden.dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("announced", "applied"), [(300.0, 300.0), (300.0, 7.0), (None, 300.0)])
def test_any_upstream_factor_gives_its_gradient(target, dtype, announced, applied):
    case = Case(dtype, target.device, target.backend)
    loss = case.loss(loss_scale=announced)
    assert loss.item() == pytest.approx(case.exact_loss().item(), rel=1e-4)
    (applied * loss).backward()
    case.check([leaf.grad for leaf in case.leaves], applied * case.exact_loss())


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_fused_loss_adds_to_the_buffer(target, dtype):
    case = Case(dtype, target.device, target.backend)
    case.buffer += 1
    scale = torch.tensor(100 / 3, device=target.device)
    loss = case.loss(loss_scale=scale, weight_grad=case.buffer)
    scale.zero_()  # as a gradient scaler may change its own
    (loss * 100 / 3).backward()
    assert case.weight.grad is None
    assert (case.buffer[VOCAB:] == 1).all()
    case.check([case.hidden.grad, case.buffer - 1, case.bias.grad], 100 / 3 * case.exact_loss())


@pytest.mark.parametrize("workspace_bytes", [6000, None])
def test_logprobs_add_to_the_buffer_in_their_backward_pass(target, workspace_bytes):
    case = Case(torch.bfloat16, target.device, target.backend)
    case.buffer += 1
    options = case.options | {"workspace_bytes": workspace_bytes, "weight_grad": case.buffer}
    logprobs, entropy = linear_logprobs(case.hidden, case.weight, case.labels.cpu(), entropy=True, **options)
    assert (case.buffer == 1).all()
    (logprobs @ case.advantages + entropy.sum()).backward()
    assert case.weight.grad is None
    exact_logprobs, exact_entropy = case.exact()
    want = exact_logprobs @ case.advantages.double() + exact_entropy.sum()
    case.check([case.hidden.grad, case.buffer - 1, case.bias.grad], want)


def test_without_gradients_the_buffer_is_left_alone():
    case = Case()
    with torch.no_grad():
        case.loss(weight_grad=case.buffer)
    assert not case.buffer.any()


@pytest.mark.parametrize(("announced", "applied"), [(None, 2.0), (2.0, 1.0), (2.0, 2.001), (2.0, torch.nan)])
def test_with_a_buffer_another_factor_is_refused(announced, applied):
    case = Case()
    with pytest.raises(RuntimeError, match="Pass that number as loss_scale"):
        (applied * case.loss(loss_scale=announced, weight_grad=case.buffer)).backward()


def test_with_a_buffer_a_second_pass_is_refused():
    case = Case()
    loss = case.loss(weight_grad=case.buffer)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        checkpoint(case.loss, weight_grad=case.buffer, use_reentrant=False).backward()


@pytest.mark.heavy
def test_a_compiled_caller_may_pass_a_buffer():
    case = Case()
    torch.compile(lambda: 3 * case.loss(loss_scale=3, weight_grad=case.buffer), backend="aot_eager")().backward()
    case.check([case.hidden.grad, case.buffer, case.bias.grad], 3 * case.exact_loss())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_grad": torch.zeros(PADDED, 16).bfloat16()}, "weight_grad is torch.bfloat16"),
        ({"weight_grad": torch.zeros(VOCAB, 16)}, "shaped like weight"),
        ({"weight_grad": torch.zeros(16, PADDED).T}, "must be contiguous"),
        ({"weight_grad": torch.zeros(PADDED, 16, requires_grad=True)}, "weight_grad requires a gradient"),
        ({"weight_grad": torch.zeros(PADDED, 16, device="meta")}, "weight_grad is on meta"),
        ({"loss_scale": 0}, "loss_scale is 0"),
        ({"loss_scale": torch.inf}, "loss_scale is inf"),
        ({"loss_scale": torch.ones(2)}, "must be one number"),
    ],
)
def test_a_bad_buffer_or_scale_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Case().loss(**options)


@pytest.mark.parametrize("rows", [1, 2, 37])
@pytest.mark.parametrize("budget", [1, 500, 10**6])
def test_halves_are_rounded_in_the_memory_of_the_first(rows, budget):
    whole = torch.randn(rows, 5)
    first, second = (half.clone() for half in whole.tensor_split(2))
    rounded = round_halves(first, second, torch.float16, budget, torch.tensor(3.0))
    assert_close(rounded, (3 * whole).half(), atol=0, rtol=0)
    assert rounded.data_ptr() == first.data_ptr()
