"""From a batch's hidden states to values and the critic's loss. Its output layer has one row."""

from typing import Any

import torch
from torch import Tensor

from arl_kernels import LossConfig, policy_loss
from arl_trainer.core.records import Samples
from arl_trainer.learner.head import OutputLayer
from arl_trainer.learner.packing import MicroBatch, Minibatch

VALUE_CLIP = 0.5


def value_layer(hidden_size: int, dtype: torch.dtype) -> torch.nn.Linear:
    """It starts at 0, so the first advantages are plain returns and no rank draws other numbers."""
    layer = torch.nn.Linear(hidden_size, 1, bias=False, dtype=dtype)
    torch.nn.init.zeros_(layer.weight)
    return layer


def values_of(hidden: Tensor, layer: OutputLayer, batch: MicroBatch) -> Tensor:
    return hidden.index_select(0, batch.predictors).float() @ layer.weight[0].float()


def value_loss(
    hidden: Tensor, layer: OutputLayer, batch: MicroBatch, minibatch: Minibatch, samples: Samples, config: LossConfig
) -> Tensor:
    """This batch's share of its minibatch's loss, aggregated as the policy's is."""
    assert samples.old_values is not None
    assert samples.value_targets is not None
    values = values_of(hidden, layer, batch)
    old, targets = (one[batch.places.cpu()].to(values.device) for one in (samples.old_values, samples.value_targets))
    error, clipped = values - targets, values.detach().clamp(old - VALUE_CLIP, old + VALUE_CLIP) - targets
    halves = torch.where(error.abs() >= clipped.abs(), error, clipped).square() / 2
    # With every advantage -1, the plain policy gradient's loss is the weighted sum of its input.
    summed = LossConfig(objective="pg", aggregation=config.aggregation, norm_length=config.norm_length)
    counts: dict[str, Any] = {"num_tokens": minibatch.num_tokens, "num_sequences": minibatch.num_turns}
    advantages = torch.full_like(halves, -1)
    return policy_loss(halves, None, advantages, batch.cu_seqlens, summed, backend=layer.backend, **counts)[0]
