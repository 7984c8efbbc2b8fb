"""The segment loss and its gradient in torch operations. gpu/segments.py is the same as one Triton kernel."""

import torch
from torch import Tensor

from arl_kernels.records import SegmentLoss, Terms, Tokens


def segment_loss(tokens: Tokens, bounds: Tensor, terms: Terms, scale: float) -> SegmentLoss:
    x, advantages, lengths = tokens.logprobs, tokens.advantages, bounds.diff()
    old = x if tokens.old_logprobs is None else tokens.old_logprobs
    drift = x - old

    def mean(values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True) / lengths.clamp(min=1)

    def spread(per_segment: Tensor) -> Tensor:
        return per_segment.repeat_interleave(lengths, output_size=len(x))

    weights = torch.full_like(x, scale)
    if terms.aggregation == "seq-mean-token-mean":
        weights /= spread(lengths)
    mean_drift = mean(drift)
    masked = (mean(advantages) < 0) & (-mean_drift > terms.seq_mask_delta)
    policy_weights = weights.masked_fill(spread(masked), 0)
    if tokens.rollout_logprobs is not None:
        policy_weights *= (old - tokens.rollout_logprobs).clamp(-20, 20).exp().clamp(max=terms.tis_cap)

    log_ratio = spread(mean_drift) if terms.objective == "gspo" else drift
    value, slope, low, high = _objective(x, log_ratio, advantages, terms)
    grad = policy_weights * slope
    kl_term = entropy_term = x.new_zeros(())
    if tokens.ref_logprobs is not None:
        kl, kl_slope = _kl(tokens.ref_logprobs - x, terms.kl_estimator)
        kl_term = terms.kl_coef * (weights * kl).sum()
        grad += terms.kl_coef * weights * kl_slope
    grad_entropy = -terms.entropy_coef * weights
    if tokens.entropy is not None:
        entropy_term = (grad_entropy * tokens.entropy).sum()
    sums = (policy_weights * value).sum(), kl_term, entropy_term, low.sum(), high.sum(), masked.sum(), -drift.sum()
    return SegmentLoss(torch.stack([total.float() for total in sums]), grad, grad_entropy)


def _objective(x: Tensor, log_ratio: Tensor, advantages: Tensor, terms: Terms) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each token's term, its slope in x, and whether the lower or an upper bound held it."""
    never = torch.zeros_like(x, dtype=torch.bool)
    if terms.objective == "pg":
        return -advantages * x, -advantages, never, never
    bounded = log_ratio.clamp(max=10) if terms.objective == "gspo" else log_ratio.clamp(-20, 20)
    ratio = bounded.exp()
    ratio_slope = torch.where(bounded == log_ratio, ratio, bounded * 0)  # a NaN stays one
    if terms.objective == "sapo":
        tau = _by_sign(advantages, terms.tau_pos, terms.tau_neg)
        gate, complement = torch.sigmoid(tau * (ratio - 1)), torch.sigmoid(tau * (1 - ratio))
        return -advantages * 4 / tau * gate, -advantages * 4 * gate * complement * ratio_slope, never, never
    if terms.objective == "cispo":
        slope = -advantages * ratio.clamp(terms.low, terms.high)
        return slope * x, slope, ratio < terms.low, ratio > terms.high
    ceiling = _by_sign(advantages, terms.high, terms.dual_clip)
    low, high = (advantages < 0) & (ratio < terms.low), (advantages != 0) & (ratio > ceiling)
    held = torch.where(low, terms.low, torch.where(high, ceiling, ratio))
    return -advantages * held, -advantages * ratio_slope.masked_fill(low | high, 0), low, high


def _by_sign(advantages: Tensor, positive: float, otherwise: float) -> Tensor:
    """In float32. Given two numbers, torch.where would round them to torch's default dtype."""
    return torch.full_like(advantages, otherwise).masked_fill_(advantages > 0, positive)


def _kl(gap: Tensor, estimator: str) -> tuple[Tensor, Tensor]:
    """Return the estimate and its slope in x, where gap = ref_logprobs - x."""
    if estimator == "k1":
        return -gap, torch.ones_like(gap)
    if estimator == "k2":
        return gap * gap / 2, -gap
    gap = gap.clamp(-20, 20)
    growth = gap.expm1()
    return (growth - gap).clamp(max=10), (-growth).masked_fill(growth - gap > 10, 0)
