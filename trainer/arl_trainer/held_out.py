"""Finds the test tasks that training could draw too. Built-in environments keep their own splits apart."""

from collections.abc import Sequence

from arl_envs.registry import BUILTIN
from arl_trainer.config.schema import Config
from arl_trainer.errors import UsageError
from arl_trainer.hosting.calls import UNLIMITED
from arl_trainer.rollout.game import Game
from arl_trainer.rollout.player import Player
from arl_trainer.rollout.starts import HeldOut, Start, digest
from arl_trainer.tasks import Source, evaluation_sources, evaluation_tasks, sample_of, training_sources

PROBED = 128  # training tasks
DISTINCT = 0.8  # starts tell tasks apart if this share of them differ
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
        probes = _starts(player.look([training.assign(task, 0) for task in sample_of(total, PROBED, "probe")]))
        trained += probes
        if test.env.split == "train" and test.env.data == training.env.data:  # as the user asked
            continue
        distinct = {one.task: one for one in planned if one.env == test.env}
        games = player.look(list(distinct.values()))
        own = _identities(_starts(games), probes, counts_its_tasks=total != UNLIMITED)
        _check_enough_is_left(test, own, probes)
        digests |= own
    return HeldOut(frozenset(digests), digest(repr(trained)))


def _starts(games: Sequence[Game]) -> list[Start]:
    return [game.start for game in games if game.start is not None]


def _identities(tests: list[Start], probes: list[Start], *, counts_its_tasks: bool) -> set[str]:
    """Tasks that start alike may differ in something hidden. Then num_tasks is taken at its word."""
    if len({*tests, *probes}) < 2:
        return set()
    for kind in Start._fields:
        samples = [[getattr(start, kind) for start in starts] for starts in (tests, probes)]
        if (
            all(len(set(sample)) >= DISTINCT * len(sample) for sample in samples)
            and len({*samples[0], *samples[1]}) > 1
        ):
            return set(samples[0])
    return set() if counts_its_tasks else {start.exact for start in tests}


def _check_enough_is_left(test: Source, digests: set[str], probes: list[Start]) -> None:
    shared = sum(not digests.isdisjoint(start) for start in probes)
    if shared > MOST_SHARED * len(probes):
        raise UsageError(
            f"{shared} of {len(probes)} training tasks of {test.env.name} start as a test task "
            f"{f'of {test.env.data} ' if test.env.data else ''}does, so its score would not be a test's. Set num_tasks "
            "and give each seed below it a task of its own, or keep the splits apart in the constructor or the data. "
            "If tasks differ in something hidden, put that in info['state']."
        )
