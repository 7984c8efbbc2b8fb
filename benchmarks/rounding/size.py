"""How many turns rounding puts outside SAMPO's band: `python -m benchmarks.rounding.size`.

It samples replies, moves every weight by about 1e-6, which changes nothing real, and scores them again.
Any `arl train` flags may follow, such as --model.name.
"""

import sys
from itertools import product
from unittest.mock import patch

from arl_trainer.config.files import load_config
from arl_trainer.core.records import Needs
from arl_trainer.launch import job
from arl_trainer.learner import rounding
from arl_trainer.training.building import build_learner
from tests.support.records import Step, prompt_of, reply_of, turn
from tests.support.runs import engine_of
from tests.trainer.engine_contract import generate, request
from tests.trainer.learner_contract import nudge

THINGS = ("box", "key", "door", "apple", "lamp", "map", "chest", "rope")
ROOMS = ("kitchen", "cellar", "garden", "attic", "hall", "shed", "study", "vault")
LENGTHS = (4, 32)
NUDGE = 1e-6
SAMPLE_TOKENS = 400  # what a step of 10,000 tokens would score again


def checked(dtype):
    flags = ["--model.dtype", dtype, "--algorithm.kl_coef=0", *sys.argv[1:]]
    return job.checked(load_config("quickstart", flags))


def sample_turns(config, pretrained, ranks):
    questions = [f"You need the {thing} in the {room}. Think step by step." for thing, room in product(THINGS, ROOMS)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = pretrained.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    requests = [request(ids, seed=seed, temperature=1.0, max_tokens=max(LENGTHS)) for seed, ids in enumerate(prompts)]
    with engine_of(config, pretrained, ranks) as engine:
        return [turn(ids, reply.tokens) for ids, reply in zip(prompts, generate(engine, requests), strict=True)]


def measure(dtype, turns):
    config, pretrained, ranks = checked(dtype)
    learner, loss = build_learner(config, pretrained, ranks), config.loss_at(1)
    packed = Step(learner, turns).packed

    def scores():
        return learner.forward_passes(packed, Needs(old_policy=True, reference=False), 1.0).old_policy

    nudge(learner, NUDGE, seed=0)  # the stored weights lie exactly on bf16's grid, unlike those of a run in progress
    old, estimates = scores(), {}
    for length in LENGTHS:
        short = [turn(prompt_of(one), reply_of(one)[:length]) for one in turns]
        cut = old.logprobs.view(len(turns), -1)[:, :length].flatten()
        step = Step(learner, short)
        with patch.object(rounding, "SAMPLE_SHARE", SAMPLE_TOKENS / step.minibatches[0].distinct_tokens):
            probe = learner.probe_rounding(step.packed, cut, 1.0)
        estimates[length] = rounding.share_outside(step.packed.shard, cut, probe, loss)
    nudge(learner, NUDGE, seed=1)
    changes = (scores().logprobs - old.logprobs).view(len(turns), -1)
    for length, estimate in estimates.items():
        ratios = changes[:, :length].mean(1).exp()
        outside = ((ratios < 1 - loss.clip_low) | (ratios > 1 + loss.clip_high)).float().mean()
        spread = ratios.log().std()
        print(f"{dtype}, {length} tokens: spread {spread:.4f}, {outside:.0%} outside, {estimate:.0%} estimated")


if __name__ == "__main__":
    exact = checked("float32")
    with exact[2].connected():
        sampled = sample_turns(*exact)
        for name in ("float32", "float16", "bfloat16"):
            measure(name, sampled)
