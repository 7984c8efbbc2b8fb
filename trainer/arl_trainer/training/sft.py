"""Behaviour cloning before RL, and where its demonstrations come from."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch

from arl_kernels import LossConfig
from arl_trainer.collect.collector import Collector, mostly_whole
from arl_trainer.collect.demonstration_files import read_demonstrations
from arl_trainer.collect.demonstrations import demonstrate
from arl_trainer.collect.tasks import rollouts, training_sources
from arl_trainer.core.errors import Halt, UsageError
from arl_trainer.core.records import Episode, Samples, UpdateStats, turns_of
from arl_trainer.core.seeds import derive_seed
from arl_trainer.learner.packing import pack
from arl_trainer.rollout.game import Assignment
from arl_trainer.runs.run import Run
from arl_trainer.training.parts import Parts


def clone(run: Run, parts: Parts) -> None:
    sft = run.config.sft
    if sft.steps:
        with run.phase("clone"):
            if sft.source == "self":
                parts.publish(0)
            lesson = lessons(parts.collector)
            parts.give_learner_the_device()
            for step in range(run.restore_cloning(parts) + 1, sft.steps + 1):
                try:
                    episodes = lesson(step)
                except Halt as halt:
                    if step > 1:
                        run.stop_cloning(step - 1, parts, halt)
                    raise
                run.record_cloning(step, episodes, _imitate(parts, episodes, sft.lr))
                run.stop_cloning(step, parts)
        run.export("cloned", parts)
    parts.learner.begin_rl()


def _imitate(parts: Parts, episodes: list[Episode], lr: float) -> UpdateStats:
    """It is the plain policy gradient with every advantage 1."""
    turns = turns_of(episode for episode in episodes if not episode.failed)
    minibatches = pack(turns, [range(len(turns))], parts.learner.layout)
    samples = Samples(advantages=torch.ones(minibatches[0].num_tokens))
    return parts.learner.update(minibatches, samples, LossConfig(objective="pg"), temperature=1.0, lr=lr)


def lessons(collector: Collector) -> Callable[[int], list[Episode]]:
    """Each step's episodes. The policy's own are all played at once, while the engine has the first weights."""
    sft = collector.config.sft
    if sft.source in ("expert", "format") and not sft.demonstrations:
        return partial(_shown, collector, sft.episodes)
    stock = {"self": _own_best, "file": _from_file}.get(sft.source, _shown)(collector, sft.wanted)
    stock = [episode for episode in stock if episode.turns and not episode.failed]
    if not stock:
        raise UsageError(
            "No rollout was good enough to clone: none won, beat its task's others or reached sft.min_return. "
            "Raise sft.best_of, lower sft.min_return, or pass --sft.source format."
        )
    seed = collector.config.run.seed
    size = min(sft.episodes, len(stock))

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> list[Episode]:
        return random.Random(derive_seed(seed, "clone", epoch)).sample(stock, len(stock))

    def lesson(step: int) -> list[Episode]:
        places = (divmod(place, len(stock)) for place in range((step - 1) * size, step * size))
        return [shuffled(epoch)[place] for epoch, place in places]

    return lesson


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
