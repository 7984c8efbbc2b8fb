"""verl's policy losses, with its settings, denominators and metrics, on the segment kernel."""

from functools import partial
from typing import Any

from torch import Tensor
from verl.trainer.ppo import core_algos

from arl_kernels import LossConfig, pack_actions, policy_loss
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
    mode = "seq-mean-token-mean" if objective == "sapo" else loss_agg_mode  # verl's sapo ignores the setting
    if mode not in _AGGREGATIONS:
        raise ValueError(f"loss_agg_mode is {mode!r}, but must be one of {', '.join(_AGGREGATIONS)}.")
    batch = config.global_batch_info
    replicas = batch.get("dp_size", 1)
    counts: dict[str, Any] = {}
    if mode == "token-mean":
        counts["num_tokens"] = batch.get("batch_num_tokens")
    elif mode != "token-sum":
        counts["num_sequences"] = batch.get("global_batch_size")
    if replicas > 1 and any(count is None for count in counts.values()):
        raise ValueError(f"{mode} over {replicas} ranks needs the whole batch's counts in config.global_batch_info.")
    settings = LossConfig(
        objective=objective,
        aggregation=_AGGREGATIONS[mode],
        norm_length=batch.get("loss_scale_factor") or response_mask.shape[-1],
        clip_low=min(1.0, config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low),
        clip_high=config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high,
        dual_clip=config.clip_ratio_c if objective == "ppo" else None,
        tau_pos=config.tau_pos,
        tau_neg=config.tau_neg,
    )
    if rollout_is_weights is not None:  # never negative, so they scale each term through its advantage
        advantages = advantages * rollout_is_weights
    cu_seqlens, new, old, gains = pack_actions(response_mask, log_prob, old_log_prob, advantages, segments="rows")
    loss, stats = policy_loss(new, old, gains, cu_seqlens, settings, **counts)
    if mode == "token-sum":
        loss = loss * len(new)

    drift, count = new.detach() - old, max(1, len(new))
    dual = int(((gains < 0) & (drift.exp() > settings.dual_clip)).sum()) if settings.dual_clip else 0
    metrics = {
        "actor/pg_clipfrac": (float(stats.clipped_low + stats.clipped_high) - dual) / count,
        "actor/pg_clipfrac_lower": dual / count,
        "actor/ppo_kl": -float(drift.sum()) / count,
    }
    return loss * replicas, metrics  # FSDP averages over the ranks
