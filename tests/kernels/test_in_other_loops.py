"""What another trainer's loop does to the kernels: padding, counts, schedules, odd defaults and broken inputs."""

from dataclasses import replace
from itertools import product
from typing import get_args

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs, policy_loss
from arl_kernels.config import Aggregation, Objective
from tests.support.reference import assert_gradients_match, exact_logprobs, exact_loss, head_inputs

OBJECTIVES = get_args(Objective)


@pytest.mark.parametrize("name", ["clip_high", "dual_clip", "tis_cap"])
def test_a_bound_past_float32_is_no_bound(target, name):
    new, old, advantages = torch.randn(3, 6, device=target.device, generator=torch.Generator(target.device))
    bounds = torch.tensor([0, 2, 6], dtype=torch.int32, device=target.device)

    def loss(bound):
        config = LossConfig(**{name: bound})
        return policy_loss(new, old, advantages, bounds, config, rollout_logprobs=new, backend=target.backend)[0]

    assert_close(loss(1e308), loss(1e30))


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_an_ignored_row_counts_for_nothing(target, aggregation):
    hidden, weight, labels = head_inputs(12, 16, 70, device=target.device)
    config = LossConfig(objective="gspo", aggregation=aggregation, kl_coef=0.3, entropy_coef=0.1)
    kept = torch.tensor([0, 1, 3, 8, 9, 10], device=target.device)  # of three turns of four, the second goes whole
    logprobs, entropy = exact_logprobs(hidden[kept], weight, labels[kept])
    old, ref, advantages = torch.full((3, 12), torch.nan, device=target.device)
    for values in (old, ref):
        values[kept] = logprobs.detach().float() + 0.1 * torch.randn(6, device=target.device)
    advantages[kept] = torch.randn(6, device=target.device)
    labels = labels.masked_fill(old.isnan(), -100)

    arguments = labels, old, advantages, torch.tensor([0, 4, 8, 12]), config
    got, _ = fused_policy_loss(hidden, weight, *arguments, ref_logprobs=ref, backend=target.backend)

    want = exact_loss(logprobs, old[kept], advantages[kept], [0, 3, 6], config, ref[kept], entropy)
    assert got.item() == pytest.approx(want.item(), rel=1e-4)
    assert_gradients_match(got, want, [hidden, weight])


@pytest.mark.parametrize(
    ("aggregation", "counts", "message"),
    [
        ("token-mean", {"num_sequences": 9}, "token-mean divides by num_tokens"),
        ("seq-mean-token-sum", {"num_tokens": 9}, "divides by num_sequences"),
        ("token-mean", {"num_tokens": 3}, "num_tokens is 3, but this call alone has 4"),
        ("seq-mean-token-mean", {"num_sequences": torch.tensor(1)}, "num_sequences is 1, but this call alone has 2"),
        ("token-mean", {"num_tokens": torch.tensor([4, 4])}, "must be one number"),
    ],
)
def test_a_count_that_cannot_be_right_is_refused(aggregation, counts, message):
    with pytest.raises(ValueError, match=message):
        policy_loss(
            -torch.ones(4), None, torch.ones(4), torch.tensor([0, 1, 4]), LossConfig(aggregation=aggregation), **counts
        )


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_the_default_dtype_changes_no_bit(target, default):
    hidden, weight, labels = head_inputs(9, 16, 70, device=target.device)
    logprobs, _ = linear_logprobs(hidden, weight, labels, backend=target.backend)
    old = logprobs.detach() + torch.linspace(-0.006, 0.006, 9, device=target.device)
    arguments = hidden, weight, labels, old, torch.randn(9, device=target.device), torch.arange(10)

    def results():
        for objective in OBJECTIVES:
            config = LossConfig(objective=objective, clip_low=0.003, clip_high=0.004, entropy_coef=0.01)
            loss, _ = fused_policy_loss(*arguments, config, temperature=0.999, num_tokens=1001, backend=target.backend)
            yield loss, *torch.autograd.grad(loss, (hidden, weight))

    want = list(results())
    torch.set_default_dtype(default)
    try:
        got = list(results())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(got, want, atol=0, rtol=0)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_nan_shows_in_the_loss_and_the_gradient(target, objective):
    config = LossConfig(objective=objective, kl_coef=0.1, tis_cap=2.0, seq_mask_delta=0.1)
    names = ["logprobs", "old_logprobs", "advantages", "ref_logprobs", "rollout_logprobs"]
    for broken, sign in product(names, (1, -1)):
        given = {name: torch.full((4,), -1.0, device=target.device) for name in names}
        given["advantages"] *= sign
        given[broken][1] = torch.nan
        given["logprobs"].requires_grad_()
        loss, _ = policy_loss(**given, cu_seqlens=torch.tensor([0, 2, 4]), config=config, backend=target.backend)
        (gradient,) = torch.autograd.grad(loss, given["logprobs"])
        assert loss.isnan(), broken
        assert gradient[1].isnan(), broken
        assert gradient[2:].isfinite().all(), broken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("leaf", [0, 1])
def test_a_nan_in_the_heads_inputs_shows(target, dtype, leaf):
    inputs = head_inputs(5, 16, 70, dtype=dtype, device=target.device)
    inputs[leaf].data[2, 3] = torch.nan
    logprobs, _ = linear_logprobs(*inputs, backend=target.backend)
    assert logprobs[2].isnan()
    assert all(gradient.isnan().any() for gradient in torch.autograd.grad(logprobs.sum(), inputs[:2]))


@pytest.mark.parametrize("ban", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_banned_label_spoils_nothing_else(target, ban):
    hidden, weight, labels = head_inputs(8, 16, 70, spread=40.0, device=target.device)
    labels = torch.arange(8, device=target.device)
    bias = torch.zeros(70, device=target.device)
    bias[0] = ban
    logprobs, entropy = linear_logprobs(hidden, weight, labels, bias=bias, entropy=True, backend=target.backend)
    want_logprobs, want_entropy = exact_logprobs(hidden, weight[1:], (labels - 1).clamp(min=0))
    assert logprobs[0].item() == pytest.approx(ban, rel=1e-6)
    assert_close(entropy.double(), want_entropy, atol=1e-4, rtol=0)
    got = logprobs[1:].sum() + entropy.sum()
    want = want_logprobs[1:].sum() + want_entropy.sum()
    assert_gradients_match(got, want, [hidden, weight], 1e-4)


def test_the_lowest_temperature_is_exact_and_a_lower_one_refused(target):
    inputs = head_inputs(64, 16, 70, spread=10.0, device=target.device)
    logprobs, entropy = linear_logprobs(*inputs, temperature=1e-6, entropy=True, backend=target.backend)
    assert_close(logprobs.double(), exact_logprobs(*inputs, temperature=1e-6)[0], rtol=1e-3, atol=1e-3)
    assert entropy.abs().max() < 1e-3
    for temperature in (1e-8, torch.tensor(1e-8)):
        with pytest.raises(ValueError, match="at least 1e-06"):
            linear_logprobs(*inputs, temperature=temperature, backend=target.backend)


def test_a_second_derivative_is_refused():
    hidden, weight, labels = head_inputs(4, 8, 20)
    rest = None, torch.ones(4), torch.tensor([0, 4]), LossConfig()
    for result in (
        linear_logprobs(hidden, weight, labels)[0].sum(),
        policy_loss(hidden[:, 0], *rest)[0],
        fused_policy_loss(hidden, weight, labels, *rest)[0],
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(result, hidden, create_graph=True)


@pytest.mark.heavy
@pytest.mark.slow
def test_values_that_change_at_every_step_do_not_recompile():
    hidden, weight, labels = head_inputs(6, 16, 50)
    old, ref, advantages = -4 + 0.2 * torch.randn(3, 6)
    cu_seqlens = torch.tensor([0, 2, 6])

    def loss(config, temperature, tokens, turns):
        shared = {"ref_logprobs": ref, "num_tokens": tokens, "num_sequences": turns}
        rest = old, advantages, cu_seqlens, config
        logprobs, entropy = linear_logprobs(hidden, weight, labels, temperature=temperature, entropy=True)
        fused, _ = fused_policy_loss(hidden, weight, labels, *rest, temperature=temperature, **shared)
        return fused + policy_loss(logprobs, *rest, entropy=entropy, **shared)[0]

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(loss, fullgraph=True, backend=counter)
    frames = []
    for step in range(1, 7):
        numbers = {"kl_coef": 0.1 / step, "entropy_coef": 0.01 / step, "clip_low": 0.3 / step, "clip_high": 0.4 / step}
        arguments = replace(LossConfig(), **numbers), 1 + step / 7, 6 + step, 2.5 + step
        got = compiled(*arguments)
        want = loss(*arguments)
        assert_close(got, want)
        assert_close(torch.autograd.grad(got, (hidden, weight)), torch.autograd.grad(want, (hidden, weight)))
        frames.append(counter.frame_count)
    assert frames[1] == frames[-1]  # the second step makes the numbers inputs
