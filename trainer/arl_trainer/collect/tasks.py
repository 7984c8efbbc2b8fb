"""Which tasks a step gets, from which environment and at which stage. They follow from the seed and the step alone."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from arl_envs.splits import WHOLE
from arl_trainer.config.schema import Config
from arl_trainer.core.seeds import derive_seed
from arl_trainer.env_pool.calls import UNLIMITED, EnvSpec
from arl_trainer.env_pool.pool import EnvPool
from arl_trainer.rollout.game import Assignment

SPARE = 8  # so many times the validation tasks are drawn, since some may turn out to be test tasks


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


def training_tasks(config: Config, pool: EnvPool, count: int, step: int, *when: int | str) -> list[Assignment]:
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


def evaluation_tasks(config: Config, pool: EnvPool) -> list[Assignment]:
    """The same tasks and sampling seeds at every step of every run, so that results compare."""
    settings, assignments = config.eval, list[Assignment]()
    for source in evaluation_sources(config):
        total = pool.traits(source.env).num_tasks
        if total == UNLIMITED:  # generated tasks, which stand in no order
            tasks = list(range(settings.episodes))
        else:
            is_a_whole_file = source.env.split == WHOLE and Path(source.env.data or "").expanduser().is_file()
            tasks = _evenly(
                sample_of(total, total if is_a_whole_file else settings.episodes, "eval"), settings.episodes
            )
        assignments += [
            source.assign(task, derive_seed("eval", number + sample * len(tasks)))
            for number, task in enumerate(tasks)
            for sample in range(settings.samples)
        ]
    return assignments


def validation_tasks(
    config: Config, pool: EnvPool, keep: Callable[[list[Assignment]], list[Assignment]]
) -> list[Assignment]:
    """The tasks that pick the best policy. `keep` takes the test tasks out of a draw."""
    count, assignments = config.eval.validation_episodes, list[Assignment]()
    tested = {(one.env, one.task) for one in evaluation_tasks(config, pool)}
    for source in validation_sources(config):
        drawn = sample_of(pool.traits(source.env).num_tasks, SPARE * count, "validation", in_order=False)
        untested = [task for task in drawn if (source.env, task) not in tested] or drawn
        candidates = [source.assign(task, 0) for task in untested]
        kept = keep(candidates[:count])
        if len(kept) < count:
            kept += keep(candidates[count:])
        tasks = _evenly([one.task for one in kept[:count] or candidates[:count]], count)
        assignments += [source.assign(task, derive_seed("validation", number)) for number, task in enumerate(tasks)]
    return assignments


def sample_of(total: int, count: int, purpose: str, *, in_order: bool = True) -> list[int]:
    """Each task has the same chance, wherever it stands in its split."""
    tasks = random.Random(derive_seed(purpose)).sample(range(total), min(count, total))
    return sorted(tasks) if in_order else tasks


def evaluation_sources(config: Config) -> list[Source]:
    """[eval] overrides the first environment. Those mixed with it use their test split."""
    (first, *others), settings = _sources(config), config.eval
    is_own_data = settings.data is not None and not _same_path(settings.data, first.env.data)
    split = WHOLE if is_own_data and settings.split == "test" else settings.split
    options, data = first.env.options | settings.options, settings.data or first.env.data
    env = replace(first.env, data=data, split=split, options=options)
    first = replace(first, env=env, max_turns=settings.max_turns or first.max_turns)
    return [first, *(replace(other, env=replace(other.env, split="test")) for other in others)]


def validation_sources(config: Config) -> list[Source]:
    """As training has them at its last stage, with the first in eval.validation_split."""
    first, *others = training_sources(config, sum(stage.steps for stage in config.curriculum.stages))
    return [replace(first, env=replace(first.env, split=config.eval.validation_split)), *others]


def every_source(config: Config) -> list[Source]:
    """Of training at every stage, of evaluation and of validation."""
    steps = accumulate((stage.steps for stage in config.curriculum.stages), initial=0)
    training = [source for step in steps for source in training_sources(config, step)]
    return training + evaluation_sources(config) + validation_sources(config)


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


def _evenly(tasks: list[int], count: int) -> list[int]:
    """Every task equally often, and at least `count` in all."""
    return tasks * math.ceil(count / len(tasks))


def _same_path(one: str, other: str | None) -> bool:
    return other is not None and Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
