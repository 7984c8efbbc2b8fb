from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs, policy_loss
from arl_kernels.config import Aggregation, Objective
from tests.support.reference import assert_gradients_match, exact_logprobs, exact_loss, head_inputs

BOUNDS = [0, 0, 1, 20, 20, 35, 130, 133, 150, 150]  # empty turns, a one-token turn, and one longer than a chunk


@pytest.mark.parametrize(
    ("objective", "aggregation", "dtype", "entropy_coef", "workspace_bytes"),
    [
        ("gspo", "seq-mean-token-mean", torch.float32, 0.1, 120_000),
        ("gspo", "seq-mean-token-mean", torch.bfloat16, 0.0, 120_000),
        ("gspo", "seq-mean-token-mean", torch.bfloat16, 0.0, None),
        ("ppo", "token-mean", torch.bfloat16, 0.1, 120_000),
        ("ppo", "token-mean", torch.bfloat16, 0.1, None),
        ("cispo", "seq-mean-token-sum", torch.float32, 0.0, 120_000),
        ("sapo", "seq-mean-token-const", torch.float32, 0.0, None),
        ("pg", "token-mean", torch.float16, 0.0, 120_000),
    ],
)
def test_matches_float64(target, workspace_bytes, objective, aggregation, dtype, entropy_coef):
    hidden, weight, labels = head_inputs(vocab=331, dtype=dtype, device=target.device)
    bias = torch.randn(331, device=target.device, dtype=dtype, requires_grad=True)
    config = LossConfig(
        objective=objective, aggregation=aggregation, clip_low=0.05, kl_coef=0.2, entropy_coef=entropy_coef
    )
    logprobs, entropy = exact_logprobs(hidden, weight, labels, bias=bias, temperature=0.8)
    old, ref = (logprobs.detach() + 0.3 * torch.randn(2, 150, device=target.device)).float()
    advantages = torch.randn(150, device=target.device)
    options = {"bias": bias, "temperature": 0.8, "workspace_bytes": workspace_bytes, "backend": target.backend}

    got, stats = fused_policy_loss(
        hidden, weight, labels, old, advantages, torch.tensor(BOUNDS), config, ref_logprobs=ref, **options
    )
    want = exact_loss(logprobs, old, advantages, BOUNDS, config, ref, entropy)
    assert got.item() == pytest.approx(want.item(), rel=1e-4, abs=1e-6)
    assert_close((stats.logprobs, stats.entropy), (logprobs, entropy), atol=2e-5, rtol=0, check_dtype=False)
    assert not stats.logprobs.requires_grad
    for factor in (1, 300):
        assert_gradients_match(factor * got, factor * want, [hidden, weight, bias])


@pytest.mark.parametrize("bounds", [[0], [0, 0]])
def test_no_tokens_give_zero_and_zero_gradients(target, bounds):
    hidden, weight, labels = head_inputs(0, device=target.device)
    empty = hidden.new_zeros(0)
    loss, _ = fused_policy_loss(
        hidden, weight, labels, None, empty, torch.tensor(bounds), LossConfig(), backend=target.backend
    )
    loss.backward()
    assert loss == 0
    assert not weight.grad.any()


def test_the_upstream_factor_is_not_rounded(target):
    hidden, weight, labels = head_inputs(40, vocab=99, dtype=torch.bfloat16, device=target.device)
    arguments = labels, None, torch.ones(40, device=target.device), torch.tensor([0, 40]), LossConfig()
    loss, _ = fused_policy_loss(hidden, weight, *arguments, backend=target.backend)
    (whole,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    (third,) = torch.autograd.grad(loss / 3, hidden)
    ratio = whole.float().norm() / third.float().norm()
    assert ratio.item() == pytest.approx(3, rel=5e-4)  # bf16's third is 2e-3 off


def test_accumulating_a_gradient_does_not_change_the_saved_one(target):
    hidden, weight, labels = head_inputs(5, device=target.device)
    arguments = labels, None, hidden.new_ones(5), torch.tensor([0, 5]), LossConfig()
    loss, _ = fused_policy_loss(hidden, weight, *arguments, backend=target.backend)
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert_close(weight.grad, 3 * once)


@given(
    lengths=st.lists(st.integers(0, 40), max_size=6),
    width=st.integers(1, 40),
    vocab=st.integers(2, 900),
    config=st.builds(
        LossConfig,
        objective=st.sampled_from(get_args(Objective)),
        aggregation=st.sampled_from(get_args(Aggregation)),
        entropy_coef=st.sampled_from([0.0, 0.1]),
        seq_mask_delta=st.sampled_from([None, 0.01]),
        tis_cap=st.sampled_from([None, 1.1]),
    ),
    softcap=st.sampled_from([None, 4.0]),
    workspace_bytes=st.sampled_from([None, 1, 50_000]),
    backend=st.sampled_from(["cpu", "torch"]),
)
def test_equals_the_two_calls_composed(lengths, width, vocab, config, softcap, workspace_bytes, backend):
    torch.manual_seed(0)
    hidden, weight, labels = head_inputs(sum(lengths), width, vocab)
    logprobs, entropy = linear_logprobs(hidden, weight, labels, softcap=softcap, entropy=True, backend=backend)
    old, rollout, advantages = logprobs.detach() + 0.3 * torch.randn(3, len(labels))
    arguments = old, advantages, torch.tensor([0, *lengths]).cumsum(0), config
    shared = {"rollout_logprobs": rollout, "backend": backend}
    want, want_stats = policy_loss(logprobs, *arguments, entropy=entropy, **shared)
    got, stats = fused_policy_loss(
        hidden, weight, labels, *arguments, softcap=softcap, workspace_bytes=workspace_bytes, **shared
    )
    assert_close(vars(stats), vars(want_stats) | {"logprobs": logprobs, "entropy": entropy}, atol=1e-4, rtol=1e-4)
    assert_gradients_match(got, want, [hidden, weight], 1e-4)
