"""Behaviour cloning before RL, and where its demonstrations come from."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

import torch

from arl_kernels import LossConfig
from arl_trainer.collect import Collector, mostly_whole
from arl_trainer.errors import UsageError
from arl_trainer.learner.packing import pack
from arl_trainer.parts import Parts
from arl_trainer.records import Episode, Samples, turns_of
from arl_trainer.rollout.demonstration_files import read_demonstrations
from arl_trainer.rollout.demonstrations import demonstrate
from arl_trainer.rollout.game import Assignment
from arl_trainer.runs.run import Run
from arl_trainer.seeds import derive_seed
from arl_trainer.tasks import rollouts, training_sources


def clone(run: Run, parts: Parts) -> None:
    """It is the plain policy gradient with every advantage 1."""
    sft, learner = run.config.sft, parts.learner
    if sft.steps:
        with run.phase("clone"):
            if sft.source == "self":
                parts.publish(0)
            stream = lessons(parts.collector)
            parts.give_learner_the_device()
            for step, episodes in enumerate(stream, 1):
                turns = turns_of(episode for episode in episodes if not episode.failed)
                minibatches = pack(turns, [range(len(turns))], learner.layout)
                samples = Samples(advantages=torch.ones(minibatches[0].num_tokens))
                stats = learner.update(minibatches, samples, LossConfig(objective="pg"), temperature=1.0, lr=sft.lr)
                run.record_cloning(step, episodes, stats)
        run.export("cloned", parts)
    learner.begin_rl()


def lessons(collector: Collector) -> Iterator[list[Episode]]:
    """The policy's own rollouts are all played before this returns, while the engine has the first weights."""
    sft = collector.config.sft
    if sft.source in ("expert", "format") and not sft.demonstrations:
        return (_shown(collector, sft.episodes, step) for step in range(1, sft.steps + 1))
    stock = {"self": _own_best, "file": _from_file}.get(sft.source, _shown)(collector, sft.wanted)
    stock = [episode for episode in stock if episode.turns and not episode.failed]
    if not stock:
        raise UsageError(
            "No rollout was good enough to clone: none won, beat its task's others or reached sft.min_return. "
            "Raise sft.best_of, lower sft.min_return, or pass --sft.source format."
        )
    seed = collector.config.run.seed
    epochs = (random.Random(derive_seed(seed, "clone", epoch)).sample(stock, len(stock)) for epoch in count())
    stream = (episode for epoch in epochs for episode in epoch)
    return (list(islice(stream, min(sft.episodes, len(stock)))) for _ in range(sft.steps))


def _shown(collector: Collector, wanted: int, step: int = 0) -> list[Episode]:
    config, player = collector.config, collector.player
    assignments = rollouts(collector.training_tasks(wanted, 0, "clone", step), 1)

    def work(mine: Sequence[Assignment]) -> list[Episode]:
        return player.retries.run(lambda some: demonstrate(player, some, config), mine)

    return mostly_whole(collector.ranks.map(work, assignments))


def _own_best(collector: Collector, wanted: int) -> list[Episode]:
    """Each task's best rollout, without its invalid turns. Among equal returns, the tidiest and then the shortest."""
    config, size = collector.config, collector.config.sft.best_of
    tasks = collector.training_tasks(wanted, 0, "clone", 0)
    played, best = collector.rewarded(rollouts(tasks, size)), []
    for first in range(0, len(played), size):
        usable = [one for one in played[first : first + size] if not one.failed and any(t.valid for t in one.turns)]
        top = max(usable, default=None, key=_merit)
        stands_out = top is not None and (top.success or any(one.total_reward < top.total_reward for one in usable))
        if top and (stands_out if config.sft.min_return is None else top.total_reward >= config.sft.min_return):
            best.append(replace(top, turns=tuple(turn for turn in top.turns if turn.valid)))
    return best


def _merit(episode: Episode) -> tuple[float, int, int]:
    return episode.total_reward, -sum(not turn.valid for turn in episode.turns), -len(episode.turns)


def _from_file(collector: Collector, wanted: int) -> list[Episode]:
    config, player = collector.config, collector.player
    episodes = read_demonstrations(player, training_sources(config, 0)[0].assign(0, 0), config)
    return random.Random(derive_seed(config.run.seed, "clone")).sample(episodes, min(wanted, len(episodes)))
