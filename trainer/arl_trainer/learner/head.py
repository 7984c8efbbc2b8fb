"""From a batch's hidden states to log-probs and a loss. Training has no other way there."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import arl_kernels
from arl_kernels import LossConfig, LossStats
from arl_trainer.core.records import Samples, Scores
from arl_trainer.learner.packing import MicroBatch, Minibatch


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class OutputLayer:
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    group: dist.ProcessGroup | None = None
    backend: str = "auto"  # of arl_kernels

    def options(self) -> dict[str, Any]:
        names = ("bias", "logit_scale", "softcap", "vocab_size", "group", "backend")
        return {name: getattr(self, name) for name in names}


def score_batch(hidden: Tensor, layer: OutputLayer, batch: MicroBatch, temperature: float) -> Scores:
    """Score the action tokens from hidden [T, H]. Turns that sampled the same token from one prefix share a row."""
    pairs, copies = _distinct_rows(batch)
    logprobs, entropy = arl_kernels.linear_logprobs(
        hidden.index_select(0, pairs[0]),
        layer.weight,
        pairs[1],
        temperature=temperature,
        entropy=True,
        **layer.options(),
    )
    assert entropy is not None
    return Scores(logprobs=logprobs.index_select(0, copies), entropy=entropy.index_select(0, copies))


def batch_loss(
    hidden: Tensor,
    layer: OutputLayer,
    batch: MicroBatch,
    minibatch: Minibatch,
    samples: Samples,
    config: LossConfig,
    temperature: float,
) -> tuple[Tensor, LossStats, Scores]:
    """This batch's share of its minibatch's loss. The shares add."""
    places = batch.places.cpu()

    def pick(values: Tensor | None) -> Any:
        return None if values is None else values[places].to(hidden.device)

    keywords: dict[str, Any] = {
        "old_logprobs": pick(samples.old_logprobs),
        "advantages": pick(samples.advantages),
        "cu_seqlens": batch.cu_seqlens,
        "config": config,
        "ref_logprobs": pick(samples.ref_logprobs),
        "rollout_logprobs": pick(samples.rollout_logprobs),
        "num_tokens": minibatch.num_tokens,
        "num_sequences": minibatch.num_turns,
    }
    # Short replies repeat within a group. Scoring each distinct row once takes at most 4 GEMMs on those rows,
    # against the fused call's 3 on all of them.
    if 4 * len(_distinct_rows(batch)[0][0]) < 3 * len(places):
        scores = score_batch(hidden, layer, batch, temperature)
        loss, stats = arl_kernels.policy_loss(
            scores.logprobs, entropy=scores.entropy, backend=layer.backend, **keywords
        )
        return loss, stats, scores
    rows = hidden.index_select(0, batch.predictors)
    loss, stats = arl_kernels.fused_policy_loss(
        rows, layer.weight, batch.labels, temperature=temperature, **layer.options(), **keywords
    )
    assert stats.logprobs is not None
    assert stats.entropy is not None
    return loss, stats, Scores(logprobs=stats.logprobs, entropy=stats.entropy)


def _distinct_rows(batch: MicroBatch) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the distinct (predictor, label) pairs, and which pair each action token is."""
    keys, copies = torch.unique(batch.predictors << 32 | batch.labels, return_inverse=True)
    return (keys >> 32, keys & 0xFFFFFFFF), copies
