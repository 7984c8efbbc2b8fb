"""verl's policy losses, with its settings, denominators and metrics, on the segment kernel."""

from functools import partial
from typing import Any

from torch import Tensor
from verl.trainer.ppo import core_algos

from arl_kernels import LossConfig, LossStats, pack_actions, policy_loss
from arl_kernels.adapters._host import require_parameters
from arl_kernels.config import Aggregation, Objective

_AGGREGATIONS: dict[str, Aggregation] = {
    "token-mean": "token-mean",
    "token-sum": "token-mean",  # and then multiplied by the count
    "seq-mean-token-mean": "seq-mean-token-mean",
    "seq-mean-token-sum": "seq-mean-token-sum",
    "seq-mean-token-sum-norm": "seq-mean-token-const",
}


def register() -> None:
    """Add arl_ppo, arl_gspo, arl_cispo and arl_sapo to verl's policy losses."""
    require_parameters(
        core_algos.get_policy_loss_fn("gspo"),
        "old_log_prob log_prob advantages response_mask loss_agg_mode config rollout_is_weights",
    )
    for objective in ("ppo", "gspo", "cispo", "sapo"):
        core_algos.register_policy_loss(f"arl_{objective}")(partial(_loss, objective))


def _loss(
    objective: Objective,
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """After `objective`, the arguments and the results are those of verl's own losses."""
    mode = "seq-mean-token-mean" if objective == "sapo" else loss_agg_mode  # verl's sapo ignores the setting
    if mode not in _AGGREGATIONS:
        raise ValueError(f"loss_agg_mode is {mode!r}, but must be one of {', '.join(_AGGREGATIONS)}.")
    dp_size = config.global_batch_info.get("dp_size", 1)
    counts = _global_counts(mode, config.global_batch_info, dp_size)
    settings = _loss_config(objective, mode, config, response_length=response_mask.shape[-1])
    if rollout_is_weights is not None:  # never negative, so they scale each term through its advantage
        advantages = advantages * rollout_is_weights

    cu_seqlens, logprobs, old_logprobs, advantages = pack_actions(
        response_mask, log_prob, old_log_prob, advantages, segments="rows"
    )
    loss, stats = policy_loss(logprobs, old_logprobs, advantages, cu_seqlens, settings, **counts)
    if mode == "token-sum":
        loss = loss * len(logprobs)
    metrics = _metrics(logprobs.detach() - old_logprobs, advantages, stats, settings)
    return loss * dp_size, metrics  # FSDP averages over the ranks


def _global_counts(mode: str, batch_info: dict[str, Any], dp_size: int) -> dict[str, Any]:
    """The denominator that this mode needs, as a keyword of `policy_loss`."""
    if mode == "token-sum":
        return {}
    if mode == "token-mean":
        keyword = "num_tokens"
        count = batch_info.get("batch_num_tokens")
    else:
        keyword = "num_sequences"
        count = batch_info.get("global_batch_size")
    if dp_size > 1 and count is None:
        raise ValueError(f"{mode} over {dp_size} ranks needs the whole batch's counts in config.global_batch_info.")
    return {keyword: count}


def _loss_config(objective: Objective, mode: str, config: Any, response_length: int) -> LossConfig:
    clip_low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    clip_high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return LossConfig(
        objective=objective,
        aggregation=_AGGREGATIONS[mode],
        norm_length=config.global_batch_info.get("loss_scale_factor") or response_length,
        clip_low=min(1.0, clip_low),
        clip_high=clip_high,
        dual_clip=config.clip_ratio_c if objective == "ppo" else None,
        tau_pos=config.tau_pos,
        tau_neg=config.tau_neg,
    )


def _metrics(log_ratio: Tensor, advantages: Tensor, stats: LossStats, settings: LossConfig) -> dict[str, float]:
    """verl counts the dual clip apart from the others, and calls it the lower one."""
    num_tokens = max(1, len(log_ratio))
    clipped = float(stats.clipped_low + stats.clipped_high)
    dual_clipped = 0
    if settings.dual_clip:
        beyond_dual_clip = (advantages < 0) & (log_ratio.exp() > settings.dual_clip)
        dual_clipped = int(beyond_dual_clip.sum())
    return {
        "actor/pg_clipfrac": (clipped - dual_clipped) / num_tokens,
        "actor/pg_clipfrac_lower": dual_clipped / num_tokens,
        "actor/ppo_kl": -float(log_ratio.sum()) / num_tokens,
    }
