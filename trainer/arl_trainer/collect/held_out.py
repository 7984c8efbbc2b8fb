"""Finds the test tasks that training could draw too. Built-in environments keep their own splits apart."""

from collections.abc import Sequence

from arl_envs.registry import BUILTIN
from arl_trainer.collect.tasks import Source, evaluation_sources, evaluation_tasks, sample_of, training_sources
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.env_pool.calls import UNLIMITED
from arl_trainer.rollout.game import Game
from arl_trainer.rollout.player import Player
from arl_trainer.rollout.starts import HeldOut, Start, digest

PROBED = 128  # training tasks
DISTINCT = 0.8  # starts tell tasks apart if this share of them differ
CONVINCING = 16  # so many distinct starts show it alone, even if the other split repeats its tasks
MOST_SHARED = 0.75  # of the training tasks


def find_held_out(config: Config, player: Player) -> HeldOut:
    digests: set[str] = set()
    trained: list[Start] = []
    planned = evaluation_tasks(config, player.pool)
    for test, training in zip(evaluation_sources(config), training_sources(config, 0), strict=True):
        has_own_splits = test.env.name in BUILTIN and test.env.data == training.env.data
        if has_own_splits:
            continue
        total = player.pool.traits(training.env).num_tasks
        probes = _starts(
            player.look_with_retries([training.assign(task, 0) for task in sample_of(total, PROBED, "probe")])
        )
        trained += probes
        if test.env.split == "train" and test.env.data == training.env.data:  # as the user asked
            continue
        distinct = {one.task: one for one in planned if one.env == test.env}
        games = player.look_with_retries(list(distinct.values()))
        for game in games:
            if game.failure and game.failure.is_outage:  # that task could then be trained on
                raise UsageError(f"The environment fails on test task {game.assignment.task}:\n{game.failure.message}")
        may_hide_differences = total != UNLIMITED and test.env.name not in BUILTIN
        own = _identities(_starts(games), probes, may_hide_differences)
        _check_enough_is_left(test, own, probes)
        digests |= own
    return HeldOut(frozenset(digests), digest(repr(trained)))


def _starts(games: Sequence[Game]) -> list[Start]:
    return [game.start for game in games if game.start is not None]


def _identities(tests: list[Start], probes: list[Start], may_hide_differences: bool) -> set[str]:
    """The digests that tell the test tasks from the rest. There are none if only num_tasks can be gone by."""
    for kind in Start._fields:
        tested, probed = ([getattr(start, kind) for start in starts] for starts in (tests, probes))
        distinct = [sample for sample in (tested, probed) if len(set(sample)) >= DISTINCT * len(sample)]
        is_telling = len(distinct) == 2 or any(len(sample) >= CONVINCING for sample in distinct)
        if is_telling and len({*tested, *probed}) > 1:
            return set(tested)
    if may_hide_differences or len({*tests, *probes}) < 2:
        return set()
    return {start.exact for start in tests}


def _check_enough_is_left(test: Source, digests: set[str], probes: list[Start]) -> None:
    shared = sum(not digests.isdisjoint(start) for start in probes)
    if shared > MOST_SHARED * len(probes):
        raise UsageError(
            f"{shared} of {len(probes)} training tasks of {test.env.name} start as a test task "
            f"{f'of {test.env.data} ' if test.env.data else ''}does, so its score would not be a test's. Set num_tasks "
            "and give each seed below it a task of its own, or keep the splits apart in the constructor or the data. "
            "If tasks differ in something hidden, put that in info['state']."
        )
