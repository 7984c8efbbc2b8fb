"""What makes the Megatron learner fast or small, and changes no result. Two ranks run it, on a model of 8 layers."""

import sys
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

from tests.support.records import Step, turn
from tests.trainer.learner_contract import learner_for, megatron_ready_ranks

STEM, BRANCH = 40, 6
GROUP = [turn([7] * STEM + [number] * BRANCH, [1]) for number in range(10, 14)]


def train(learner, turns, before_loss=lambda: None):
    def head(_batch, hidden, _layer):
        before_loss()
        return hidden.sum()

    learner.policy.train(Step(learner, turns).minibatches[0].packs, head, lr=1e-3, loss_scale=1.0)


def check_a_group_shares_its_prompt(learner):
    lengths = []
    learner.policy.embedding.word_embeddings.register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel()))
    train(learner, GROUP)
    assert lengths == [STEM + len(GROUP) * BRANCH]


def bytes_kept(learner, tokens):
    """By one forward pass over a sequence, weights aside."""
    storages, kept = {}, []
    weights = {parameter.untyped_storage().data_ptr() for parameter in learner.policy._policy.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def add_up():
        kept.append(sum(storage.nbytes() for address, storage in storages.items() if address not in weights))
        raise InterruptedError  # under the hooks, Megatron's backward pass would not know its weights

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), suppress(InterruptedError):
        train(learner, [turn([7] * tokens, [1])], add_up)
    return kept[0]


def check_memory(learner_with):
    learner = learner_with(cp=2, pack_tokens=50)
    full_pack = bytes_kept(learner, 100)
    assert bytes_kept(learner, 50) == pytest.approx(full_pack / 2, rel=0.05), "a pack within the budget keeps all"
    for tokens in (110, 200, 400):
        assert 0.5 * full_pack < bytes_kept(learner, tokens) <= full_pack, "a longer one recomputes just enough"
    whole = learner_with(pack_tokens=100)
    in_first_replica = torch.tensor([bytes_kept(whole, 100)])
    torch.distributed.broadcast(in_first_replica, 0)
    assert full_pack < 0.6 * in_first_replica, "each context-parallel rank keeps its own tokens"


def check_collectives_overlap_the_passes(learner):
    from megatron.core.distributed import param_and_grad_buffer as buffers

    events = []

    def noted(name):
        collective = getattr(buffers, name)
        return patch.object(buffers, name, lambda *args, **keys: events.append(name) or collective(*args, **keys))

    first_layer = learner.policy._policy.decoder.layers[0]
    first_layer.register_forward_hook(lambda *_: events.append("first layer"))
    first_layer.mlp.linear_fc2.weight.register_hook(lambda _: events.append("its gradient"))
    train(learner, GROUP)  # Megatron learns the order of the gradients here
    events.clear()
    with noted("dist_all_gather_func"), noted("dist_reduce_scatter_func"):
        train(learner, GROUP)
    assert "dist_all_gather_func" in events[events.index("first layer") : events.index("its gradient")]
    last_pass = events[len(events) - events[::-1].index("first layer") :]
    assert last_pass.index("dist_reduce_scatter_func") < last_pass.index("its gradient")
    assert events.count("dist_reduce_scatter_func") == last_pass.count("dist_reduce_scatter_func")


if __name__ == "__main__":
    with megatron_ready_ranks() as world:

        def learner_with(**layout):
            return learner_for(world, sys.argv[1], {"backend": "megatron"} | layout)

        check_a_group_shares_its_prompt(learner_with(tp=2, pack_tokens=999))
        check_memory(learner_with)
        check_collectives_overlap_the_passes(learner_with(pack_tokens=STEM + BRANCH))  # two passes on each rank
        print("checked")
