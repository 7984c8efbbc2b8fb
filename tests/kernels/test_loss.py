import math
from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from arl_kernels import LossConfig, pack_actions, policy_loss
from arl_kernels.config import Aggregation, Objective
from tests.support.cases import cases
from tests.support.reference import exact_loss


def floats(target, *values):
    return torch.tensor(values, dtype=torch.float32, device=target.device, requires_grad=True)


@pytest.mark.vectors
@pytest.mark.parametrize("case", cases("ARL_TEST_VECTORS", "losses.jsonl"))
def test_vectors(target, case):
    inputs = {
        name: floats(target, *value) if isinstance(value, list) else value for name, value in case["inputs"].items()
    }
    inputs["cu_seqlens"] = torch.tensor(case["inputs"]["cu_seqlens"], dtype=torch.int32, device=target.device)
    loss, _ = policy_loss(**inputs, config=LossConfig(**case["config"]), backend=target.backend)
    loss.backward()
    assert loss.item() == pytest.approx(case["expected"]["loss"], abs=1e-5 + 1e-4 * abs(case["expected"]["loss"]))
    for name in ("logprobs", "entropy"):
        want = case["expected"][f"grad_{name}"]
        if want is not None:
            got = torch.zeros_like(inputs[name]) if inputs[name].grad is None else inputs[name].grad
            assert_close(got, floats(target, *want), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
@pytest.mark.parametrize("objective", get_args(Objective))
def test_matches_autograd_and_adds_across_micro_batches(target, objective, aggregation):
    config = LossConfig(objective=objective, aggregation=aggregation, clip_low=0.1, kl_coef=0.3, entropy_coef=0.2)
    bounds = [0, 1, 1, 300, 304, 310]
    logprobs, entropy = (torch.randn(310, device=target.device, requires_grad=True) for _ in range(2))
    old, ref, advantages = logprobs.detach() + 0.3 * torch.randn(3, 310, device=target.device)

    def part(first, last):
        span = slice(bounds[first], bounds[last])
        cu_seqlens = torch.tensor(bounds[first : last + 1]) - bounds[first]
        counts = {"num_tokens": 310, "num_sequences": torch.tensor(4)}
        extras = {"ref_logprobs": ref[span], "entropy": entropy[span], "backend": target.backend}
        return policy_loss(logprobs[span], old[span], advantages[span], cu_seqlens, config, **counts, **extras)

    whole, stats = part(0, 5)
    parts = [part(0, 1), part(1, 2), part(2, 5)]
    want = exact_loss(logprobs.double(), old, advantages, bounds, config, ref, entropy.double())
    want_grads = torch.autograd.grad(3 * want, (logprobs, entropy))
    for got in (whole, sum(loss for loss, _ in parts)):
        assert got.item() == pytest.approx(want.item(), rel=1e-4, abs=1e-6)
        assert_close(torch.autograd.grad(3 * got, (logprobs, entropy)), want_grads, atol=1e-6, rtol=1e-4)
    for name in ("policy_term", "kl_term", "entropy_term", "clipped_low", "clipped_high", "approx_kl"):
        assert_close(sum(getattr(piece, name) for _, piece in parts), getattr(stats, name), atol=1e-5, rtol=1e-4)
    assert_close(stats.policy_term + stats.kl_term + stats.entropy_term, whole.detach())


def test_statistics_count_what_was_held(target):
    logprobs = floats(target, -1, -1, 1, 1, 2, 0)
    advantages = floats(target, -1, 1, 1, -1, -1, 1)
    config = LossConfig(dual_clip=3.0, seq_mask_delta=0.5)
    _, stats = policy_loss(logprobs, 0 * logprobs, advantages, torch.arange(7), config, backend=target.backend)
    assert (stats.clipped_low, stats.clipped_high, stats.masked_segments) == (1, 2, 1)
    assert stats.approx_kl.item() == pytest.approx(-2 / 6)


@pytest.mark.parametrize(("aggregation", "want"), [("token-mean", 1.75), ("seq-mean-token-mean", 2.5)])
def test_a_token_mean_is_not_a_mean_of_means(target, aggregation, want):
    config = LossConfig(aggregation=aggregation)
    losses = floats(target, 4, 1, 1, 1)
    loss, _ = policy_loss(losses, None, -losses, torch.tensor([0, 1, 4]), config, backend=target.backend)
    assert loss.item() == pytest.approx(want)


@pytest.mark.parametrize("objective", get_args(Objective))
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_log_ratios_give_finite_gradients(target, objective, sign):
    logprobs = floats(target, 0, -100)
    other = floats(target, -100, 0)
    config = LossConfig(objective=objective, kl_coef=1.0, tis_cap=2.0)
    extras = {"ref_logprobs": other, "rollout_logprobs": logprobs, "backend": target.backend}
    loss, _ = policy_loss(logprobs, other, floats(target, sign, sign), torch.arange(3), config, **extras)
    loss.backward()
    assert math.isfinite(loss.item())
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("objective", get_args(Objective))
def test_a_nan_log_prob_is_not_hidden(target, objective):
    logprobs = floats(target, torch.nan)
    ones = floats(target, 1)
    config = LossConfig(objective=objective)
    assert policy_loss(logprobs, -ones, ones, torch.arange(2), config, backend=target.backend)[0].isnan()


def test_masked_entries_of_a_padded_batch_reach_nothing(target):
    logprobs = floats(target, -1, -1, -1)
    old = floats(target, -1, torch.nan, -torch.inf)
    mask = torch.tensor([[1, 0, 0]], device=target.device)
    cu_seqlens, *packed = pack_actions(mask, logprobs[None], old[None], floats(target, 2))
    loss, stats = policy_loss(*packed, cu_seqlens, LossConfig(), backend=target.backend)
    loss.backward()
    assert (loss.item(), logprobs.grad.tolist()) == (-2, [-2, 0, 0])
    assert all(value.isfinite() for value in vars(stats).values() if value is not None)


def test_pack_actions_finds_turns_or_rows():
    mask = torch.tensor([[0, 1, 1, 0, 1], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    cu_seqlens, values = pack_actions(mask, torch.arange(30).view(3, 5, 2))
    assert cu_seqlens.tolist() == [0, 2, 3, 4]  # a turn does not run on into the next row
    assert values[:, 0].tolist() == [2, 4, 8, 10]
    assert pack_actions(mask, segments="rows")[0].tolist() == [0, 3, 4, 4]
    assert pack_actions(mask * 0)[0].tolist() == [0]
