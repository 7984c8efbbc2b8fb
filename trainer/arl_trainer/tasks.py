"""Which tasks a step gets, from which environment and at which stage. They follow from the seed and the step alone."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from arl_trainer.config.schema import Config
from arl_trainer.hosting.calls import EnvSpec
from arl_trainer.hosting.pool import Pool
from arl_trainer.rollout.game import Assignment
from arl_trainer.seeds import derive_seed


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    label: str | None  # None unless there is a mix
    env: EnvSpec
    max_turns: int
    weight: float

    def assign(self, task: int, seed: int) -> Assignment:
        return Assignment(env=self.env, max_turns=self.max_turns, task=task, seed=seed, label=self.label)


def training_sources(config: Config, step: int) -> list[Source]:
    first, *others = _sources(config)
    if stages := config.curriculum.stages:
        stage = stages[config.curriculum.stage_at(step)]
        env = replace(first.env, options=first.env.options | stage.options)
        first = replace(first, env=env, max_turns=stage.max_turns or first.max_turns)
    return [first, *others]


def training_tasks(config: Config, pool: Pool, count: int, step: int, *when: int | str) -> list[Assignment]:
    """One assignment for each task. `step` sets the stage, and `when` the draw."""
    seed, sources = derive_seed(config.run.seed, *when), training_sources(config, step)
    chance, assignments = random.Random(seed), list[Assignment]()
    for source, share in zip(sources, _shares([one.weight for one in sources], count, seed), strict=True):
        tasks = range(pool.traits(source.env).num_tasks)
        drawn = chance.sample(tasks, min(share, len(tasks)))
        assignments += [source.assign(drawn[number % len(drawn)], seed) for number in range(share)]
    if len(sources) > 1:  # filters favour the first tasks
        chance.shuffle(assignments)
    return assignments


def rollouts(tasks: Sequence[Assignment], count: int) -> list[Assignment]:
    """Each task `count` times in a row, with seeds that all differ."""
    return [
        replace(task, seed=derive_seed(task.seed, number, rollout))
        for number, task in enumerate(tasks)
        for rollout in range(count)
    ]


def evaluation_tasks(config: Config, pool: Pool) -> list[Assignment]:
    """The same tasks and sampling seeds at every step of every run, so that results compare."""
    settings = config.eval
    return [
        source.assign(
            number % pool.traits(source.env).num_tasks, derive_seed("eval", number + sample * settings.episodes)
        )
        for source in evaluation_sources(config)
        for number in range(settings.episodes)
        for sample in range(settings.samples)
    ]


def evaluation_sources(config: Config) -> list[Source]:
    """[eval] overrides the first environment. Those mixed with it use their test split."""
    (first, *others), settings = _sources(config), config.eval
    options, data = first.env.options | settings.options, settings.data or first.env.data
    env = replace(first.env, data=data, split=settings.split, options=options)
    first = replace(first, env=env, max_turns=settings.max_turns or first.max_turns)
    return [first, *(replace(other, env=replace(other.env, split="test")) for other in others)]


def every_source(config: Config) -> list[Source]:
    """Of training at every stage, and of evaluation."""
    steps = accumulate((stage.steps for stage in config.curriculum.stages), initial=0)
    return [source for step in steps for source in training_sources(config, step)] + evaluation_sources(config)


def _sources(config: Config) -> Iterator[Source]:
    for label, member in config.env.members().items():
        yield Source(
            label=label if config.env.mix else None,
            env=EnvSpec(name=member.name, data=member.data, options=member.options),
            max_turns=member.max_turns or config.env.max_turns,
            weight=member.weight,
        )


def _shares(weights: Sequence[float], count: int, seed: int) -> list[int]:
    """Each within one of its due, and right on average, so that even a light environment is played."""
    offset = random.Random(derive_seed(seed, "mix")).random()
    bounds = [int(count * weight / sum(weights) + offset) for weight in accumulate(weights[:-1])]
    return [stop - start for start, stop in pairwise([0, *bounds, count])]
