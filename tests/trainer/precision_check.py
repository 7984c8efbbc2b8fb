"""Prints how far bf16 or FP8 learners are from plain float32 Transformers, and what they ran on.

It takes a model and layouts as JSON.
"""

import json
import sys

import torch

from tests.support.records import Step
from tests.trainer import learner_contract as contract


def compare(ranks, model, layout):
    turns, members = contract.make_turns(), contract.MINIBATCHES[0]
    learner, oracle = contract.learner_for(ranks, model, layout, model__dtype="bfloat16"), contract.Oracle(model, turns)
    start = contract.weights_of(learner)
    exact = {name: tensor.detach().clone() for name, tensor in oracle.model.named_parameters()}
    want = oracle.scores(oracle.model)[0].detach().float()
    step = Step(learner, turns, contract.MINIBATCHES)
    learner.begin_rl()
    got = step.whole(learner.forward_passes(step.packed, contract.BOTH, contract.TEMPERATURE).old_policy.logprobs)

    advantages = torch.randn(len(want), generator=torch.Generator().manual_seed(0))
    inputs = step.inputs(advantages=advantages, old_logprobs=got, ref_logprobs=got)
    stats = learner.update(
        step.minibatches[:1], inputs, contract.LOSS, temperature=contract.TEMPERATURE, lr=contract.LR
    )
    _, norm = oracle.step(members, advantages=advantages, old_logprobs=want, ref_logprobs=want)
    after = contract.weights_of(learner)
    steps = [
        ((after[name].float() - start[name].float()).flatten(), (tensor.detach() - exact[name]).flatten())
        for name, tensor in oracle.model.named_parameters()
        if tensor.dim() > 1  # a norm's weights are near 1, where bf16 cannot show one step
    ]
    result = learner.policy.kernels() | {
        "logprob_error": (got - want).abs().mean().item(),
        "norm_error": abs(stats.grad_norms[0] / norm - 1),
        "least_cosine": min(torch.cosine_similarity(*pair, dim=0).item() for pair in steps),
        "clipped": stats.clipped[0],
        "dtypes": sorted({str(tensor.dtype) for tensor in after.values()}),
    }
    contract.release(layout)
    return result


if __name__ == "__main__":
    with contract.megatron_ready_ranks() as world:
        results = [compare(world, sys.argv[1], json.loads(layout)) for layout in sys.argv[2:]]
    print("\nresults", json.dumps(results))
