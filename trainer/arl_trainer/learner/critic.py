"""From a batch's hidden states to values and the critic's loss. Its output layer has one row."""

import torch
from torch import Tensor

from arl_kernels import LossConfig, policy_loss
from arl_trainer.core.records import LossInputs
from arl_trainer.learner.head import OutputLayer, select_rows
from arl_trainer.learner.packing import MicroBatch, Minibatch

VALUE_CLIP = 0.5


def value_layer(hidden_size: int, dtype: torch.dtype) -> torch.nn.Linear:
    """It starts at 0, so the first advantages are plain returns and no rank draws other numbers."""
    layer = torch.nn.Linear(hidden_size, 1, bias=False, dtype=dtype)
    torch.nn.init.zeros_(layer.weight)
    return layer


def values_of(hidden: Tensor, layer: OutputLayer, batch: MicroBatch) -> Tensor:
    return select_rows(hidden, batch.predictors).float() @ layer.weight[0].float()


def value_loss(
    hidden: Tensor, layer: OutputLayer, batch: MicroBatch, minibatch: Minibatch, inputs: LossInputs, config: LossConfig
) -> Tensor:
    """This micro-batch's share of its minibatch's clipped value loss, aggregated as the policy's loss is."""
    assert inputs.old_values is not None
    assert inputs.value_targets is not None
    values = values_of(hidden, layer, batch)
    old_values = inputs.old_values[batch.places].to(values.device)
    targets = inputs.value_targets[batch.places].to(values.device)

    error = values - targets
    clipped_error = values.detach().clamp(old_values - VALUE_CLIP, old_values + VALUE_CLIP) - targets
    token_losses = torch.where(error.abs() >= clipped_error.abs(), error, clipped_error).square() / 2

    # With every advantage -1, the plain policy gradient's loss is the weighted sum of its input.
    loss, _ = policy_loss(
        token_losses,
        None,
        torch.full_like(token_losses, -1),
        batch.cu_seqlens,
        LossConfig(objective="pg", aggregation=config.aggregation, norm_length=config.norm_length),
        num_tokens=minibatch.num_tokens,
        num_sequences=minibatch.num_turns,
        backend=layer.backend,
    )
    return loss
