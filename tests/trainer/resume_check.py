"""Under torchrun: a Megatron learner that is saved and loaded must equal one that never stopped, bit for bit.

It takes a scratch folder, and cases written as JSON objects: tp, pp, tied, dtype, and optionally shifted.
"""

import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from arl_trainer.core.errors import UsageError
from tests.support.tiny import save_tiny_model
from tests.trainer.learner_contract import learner_for, make_turns, megatron_ready_ranks, update


def state_of(learner):
    """This rank's weights, and its shards of the masters, the moments and the step counts."""
    adam = learner.policy._optimizer._adam
    masters = [master for group in adam.param_groups for master in group["params"]]
    state = {name: [adam.state[master][name] for master in masters] for name in ("exp_avg", "exp_avg_sq", "step")}
    state["masters"] = masters
    state["weights"] = list(learner.policy._policy.parameters())
    return {name: torch.cat([one.detach().flatten() for one in tensors]) for name, tensors in state.items()}


def check(ranks, scratch, *, tp, pp, tied, dtype, shifted=False):
    model = scratch / "model"
    checkpoint = scratch / "checkpoint"
    if ranks.is_first:
        heads = {"num_key_value_heads": tp, "num_attention_heads": 2 * tp, "head_dim": 16}
        sizes = {"num_hidden_layers": max(2, pp), "hidden_size": 16 * tp * 2, "intermediate_size": 120}
        save_tiny_model(model, "llama" if tied else "qwen3", tie_word_embeddings=tied, **heads, **sizes)
    ranks.barrier()

    def build(**changes):
        layout = {"backend": "megatron", "tp": tp, "pp": pp, "pack_tokens": 500} | changes
        return learner_for(ranks, model, layout, model__dtype=dtype, algorithm__kl_coef=0)

    with patch("arl_trainer.learner.megatron.optimizer._keep_bucket_padding") if shifted else nullcontext():
        unbroken = build()
    update(unbroken, make_turns(), steps=2)
    unbroken.save(checkpoint)
    ranks.barrier()
    saved = state_of(unbroken)
    stats = update(unbroken, make_turns(), steps=2)

    resumed = build()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*wrong offsets")
        resumed.load(checkpoint)
    was_repaired = ranks.share(any("wrong offsets" in str(one.message) for one in caught))
    assert was_repaired == shifted
    if shifted:
        check_repair(state_of(resumed), saved)
        with pytest.raises(UsageError, match=r"resume once with the learner\.tp and learner\.pp"):
            build(pp=1).load(checkpoint)
        return
    assert_close(state_of(resumed), saved, atol=0, rtol=0)
    assert update(resumed, make_turns(), steps=2).loss_scale == stats.loss_scale
    assert_close(state_of(resumed), state_of(unbroken), atol=0, rtol=0)


def check_repair(repaired, saved):
    """Only entries that never reached the file differ: a few paddings' worth, of at most 384 each."""
    assert_close(repaired["weights"], saved["weights"], atol=0, rtol=0)
    assert_close(repaired["masters"], saved["masters"], atol=0, rtol=2**-8)
    for name in ("exp_avg", "exp_avg_sq"):
        differs = repaired[name] != saved[name]
        assert differs.sum() < 2 * 384
        assert not repaired[name][differs].any()


if __name__ == "__main__":
    with megatron_ready_ranks() as world:
        for number, case in enumerate(sys.argv[2:]):
            check(world, Path(sys.argv[1]) / str(number), **json.loads(case))
            print(f"checked {case}")
