"""The supervised warm-up before RL, also called behaviour cloning."""

import torch

from arl_kernels import LossConfig
from arl_trainer.collect.sft_data import SftData
from arl_trainer.core.errors import Halt
from arl_trainer.core.records import LossInputs, UpdateStats
from arl_trainer.core.rollouts import Rollouts
from arl_trainer.runs.run import Run
from arl_trainer.training.components import Components


def warm_up(run: Run, parts: Components) -> None:
    """Take the SFT steps, if there are any. The result is RL's start, and its reference."""
    if run.config.sft.steps:
        with run.phase("clone"):
            _run_sft(run, parts)
        run.export("cloned", parts)
    parts.learner.begin_rl()


def _run_sft(run: Run, parts: Components) -> None:
    sft = run.config.sft
    if sft.source == "self":
        parts.sync_weights(0)
    data = SftData(sft, parts.collector)
    parts.give_learner_the_device()
    for step in range(run.restore_sft(parts) + 1, sft.steps + 1):
        try:
            demonstrations = data.batch(step)
        except Halt as halt:
            if step > 1:
                run.stop_sft(step - 1, parts, halt)
            raise
        stats = _sft_step(parts, demonstrations, sft.lr)
        run.record_sft(step, demonstrations.episodes, stats)
        run.stop_sft(step, parts)


def _sft_step(parts: Components, demonstrations: Rollouts, lr: float) -> UpdateStats:
    """One update on the cross-entropy of the replies, which is the plain policy gradient with every advantage 1."""
    whole = [episode for episode in demonstrations.episodes if not episode.failed]
    packed = parts.dispatcher.pack_whole(Rollouts(whole, demonstrations.store))
    inputs = LossInputs(advantages=torch.ones(packed.shard.num_tokens))
    return parts.learner.update(packed.minibatches, inputs, LossConfig(objective="pg"), temperature=1.0, lr=lr)
