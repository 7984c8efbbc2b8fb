"""Times a learner's update with SAMPO's loss, in a process of its own, since Megatron on a CPU patches torch.

It takes a model, the work as JSON and the learner's keys as JSON, and prints its figures as JSON.
"""

import json
import random
import sys
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch

from arl_trainer.config.files import config_from
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.records import LossInputs
from arl_trainer.launch import heap, preflight
from arl_trainer.learner.packing import pack
from arl_trainer.models.flops import flop_counter
from arl_trainer.models.pretrained import Pretrained
from arl_trainer.runs.speed import peak_flops
from arl_trainer.training.building import build_learner
from benchmarks.meters import peak_bytes, seconds
from tests.support import megatron_on_cpu
from tests.support.records import shard_of, turn

REPEATS = 3


def group(vocab_size, prompt, reply, replies):
    chance = random.Random(0)
    prompt_ids = chance.choices(range(vocab_size), k=prompt)
    return [turn(prompt_ids, chance.choices(range(vocab_size), k=reply)) for _ in range(replies)]


def measure(ranks, model, work, settings):
    sections = {
        "model": {"name": model, "dtype": work["dtype"]},
        "env": {"name": "frozenlake"},
        "algorithm": {"preset": "sampo"},
        "learner": settings,
    }
    pretrained = Pretrained.open(model)
    config = preflight.resolve(config_from(sections), pretrained, ranks.device)
    learner = build_learner(config, pretrained, ranks)
    shard = shard_of(group(pretrained.config.vocab_size, work["prompt"], work["reply"], work["replies"]))
    advantages = torch.randn(shard.num_tokens, generator=torch.Generator().manual_seed(0))
    inputs = LossInputs(advantages=advantages, ref_logprobs=torch.full_like(advantages, -10))

    minibatches = {}
    for name in work["packings"]:
        layout = replace(learner.layout, branches=name == "trees")
        minibatches[name] = pack(shard, np.arange(work["replies"]), layout)
    update = partial(learner.update, inputs=inputs, loss=config.loss_at(1), temperature=1.0, lr=1e-6)
    updates = {name: partial(update, [minibatch]) for name, minibatch in minibatches.items()}
    peaks = {name: peak_bytes(one) for name, one in updates.items()}  # it is also the warm-up
    rounds = [{name: seconds(one) for name, one in updates.items()} for _ in range(REPEATS)]

    flops_of = flop_counter(pretrained, lora=False, critic=False)
    peak = peak_flops(ranks.device)
    figures = {}
    for name, minibatch in minibatches.items():
        taken = median(times[name] for times in rounds)
        figures[name] = {
            "tokens": minibatch.work.tokens,
            "ms": 1e3 * taken,
            "tokens/s": minibatch.work.tokens / taken,
            "MFU": flops_of(minibatch.work) / taken / peak if peak else None,
            "peak MiB": peaks[name] / 2**20,
        }
    return figures


if __name__ == "__main__":
    folder, *as_json = sys.argv[1:]
    if not torch.cuda.is_available():
        megatron_on_cpu.install()
    heap.keep_freed_memory()
    world = Ranks.from_environment()
    with world.connected():
        print("\nfigures", json.dumps(measure(world, folder, *map(json.loads, as_json))))
