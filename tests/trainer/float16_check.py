"""Under torchrun: a float16 learner's update against float32's. It takes a model, and layouts as JSON."""

import json
import sys

import pytest
import torch

from arl_trainer.learner import loss_scale
from tests.support.records import Step
from tests.support.reference import relative_error
from tests.trainer import learner_contract as contract

# Adam's step is lr g / (|g| + 1e-8). With the gradient clipped far below 1e-8 it is in proportion to the gradient,
# and with this rate it is far above float16's spacing.
LINEAR_STEP = {"max_grad_norm": 1e-10, "weight_decay": 0}
RATE = 2000.0
FAINT = 1e-6  # as one token's share of a large minibatch. Without a loss scale, its gradient rounds to zero


def first_update(ranks, model, layout, dtype, size):
    """Return the change of the weights, and the update's statistics."""
    turns = contract.make_turns()
    learner = contract.learner_for(ranks, model, layout | LINEAR_STEP, model__dtype=dtype, algorithm__kl_coef=0)
    step = Step(learner, turns)
    advantages = size * torch.randn(step.tokens, generator=torch.Generator().manual_seed(0))
    before = contract.weights_of(learner)
    loss = contract.LossConfig(objective="gspo", aggregation="seq-mean-token-mean", entropy_coef=size * 0.05)
    stats = learner.update(step.minibatches, step.inputs(advantages=advantages), loss, temperature=0.7, lr=RATE)
    after = contract.weights_of(learner)
    contract.release(layout)
    return torch.cat([(after[name].float() - before[name].float()).flatten() for name in before]), stats


def check_update(ranks, model, layout):
    for size in (FAINT, 1.0, 1000.0):
        want, exact = first_update(ranks, model, layout, "float32", size)
        got, stats = first_update(ranks, model, layout, "float16", size)
        assert relative_error(got, want) < 0.02, (size, relative_error(got, want))
        assert stats.grad_norms == pytest.approx(exact.grad_norms, rel=0.01)
        assert stats.losses == pytest.approx(exact.losses, rel=0.01, abs=1e-3 * size)
    assert stats.loss_scale < loss_scale.INITIAL / 100, "the largest overflowed, and was repeated"


if __name__ == "__main__":
    with contract.megatron_ready_ranks() as world:
        for case in sys.argv[2:]:
            check_update(world, sys.argv[1], json.loads(case))
            print("checked")
