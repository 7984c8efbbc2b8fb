"""Divides a step's turns among minibatches and replicas, and sends each turn's tokens to its replica alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from arl_trainer.config.algorithm import AlgorithmConfig
from arl_trainer.core.episodes import Summary, TurnTable, turns_of
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.rollouts import Group, RolloutBatch, Rollouts
from arl_trainer.core.shard import Shard
from arl_trainer.core.tokens import TurnTokens, without_other_turns
from arl_trainer.learner.minibatches import Labels, choose_minibatches
from arl_trainer.learner.packing import Layout, Minibatch, TurnNumbers, distinct_tokens, pack

TRAINING_COST = 3  # forward passes


@dataclass(frozen=True, slots=True)
class PackedStep:
    """One replica's work in a step."""

    shard: Shard
    minibatches: list[Minibatch]
    idle: Minibatch | None = None  # turns that add nothing to the gradient, and get only a forward pass


class Dispatcher:
    """Every rank builds it, and calls its methods, together. The plan follows from the summaries, so all agree."""

    def __init__(self, layout: Layout, ranks: Ranks, *, reports: bool, growing_chats: bool) -> None:
        self._layout = layout
        self._ranks = ranks
        self._hosts = ranks.on_host()
        self._reports = reports
        self._growing_chats = growing_chats
        self._replica_ranks: dict[int, tuple[int, ...]] = defaultdict(tuple)
        for rank, replica in enumerate(ranks.gather(layout.replica)):
            self._replica_ranks[replica] += (rank,)

    def pack_whole(self, rollouts: Rollouts) -> PackedStep:
        """All the turns as one minibatch."""
        units = self._units(rollouts.episodes)
        shard = self._distribute(rollouts, units, pools=np.zeros_like(units))
        return PackedStep(shard, [pack(shard, np.arange(len(units)), self._layout)])

    def pack_step(
        self, batch: RolloutBatch, algorithm: AlgorithmConfig, is_idle: NDArray[np.bool_], seed: int
    ) -> PackedStep:
        """The seed alone picks each minibatch's turns, so the layout does not change the gradient."""
        rollouts = batch.trained
        units = self._units(rollouts.episodes)
        minibatch_of = choose_minibatches(units, _group_numbers(batch.kept), algorithm, seed)
        if algorithm.has_token_advantages and not self._growing_chats:
            # Values flow from turn to turn, so an episode stays on one replica, whichever minibatches it is in.
            shard = self._distribute(rollouts, _episode_numbers(rollouts.episodes), pools=np.zeros_like(units))
        else:
            # The replicas share the work of each minibatch, and apart from it that of the idle units.
            is_in_idle_unit = np.bincount(units, ~is_idle)[units] == 0
            pools = np.where(is_in_idle_unit, -1 - minibatch_of, minibatch_of)
            shard = self._distribute(rollouts, units, pools)

        members = [np.flatnonzero(minibatch_of == number) for number in range(minibatch_of.max() + 1)]
        active = [turns[~is_idle[turns]] for turns in members]
        idle = np.flatnonzero(is_idle)
        if not len(idle) or not self._pays_to_set_aside(shard, members, active, idle):
            return PackedStep(shard, [pack(shard, turns, self._layout) for turns in members])
        minibatches = [pack(shard, turns, self._layout, only=only) for turns, only in zip(members, active, strict=True)]
        return PackedStep(shard, minibatches, pack(shard, idle, self._layout))

    def _units(self, episodes: Sequence[Summary]) -> Labels:
        """A unit's turns stay together. A growing chat is one, so that one pass serves all its turns."""
        numbers = _episode_numbers(episodes)
        return numbers if self._growing_chats else np.arange(len(numbers))

    def _pays_to_set_aside(
        self, shard: Shard, members: list[TurnNumbers], active: list[TurnNumbers], idle: TurnNumbers
    ) -> bool:
        """Apart, the idle turns and the others each compute the prefixes that they share."""

        def tokens(minibatches: list[TurnNumbers]) -> float:
            return shard.total(sum(distinct_tokens(shard, turns, self._layout) for turns in minibatches))

        saved = tokens(members) - tokens(active)
        return TRAINING_COST * saved > tokens([idle])

    def _distribute(self, rollouts: Rollouts, units: Labels, pools: Labels) -> Shard:
        table = turns_of(rollouts.episodes)
        replica_of = assign_replicas(self._costs(table), units, pools, self._layout.replicas)
        received: dict[int, TurnTokens] = {}
        for part in self._hosts.exchange(self._outgoing(rollouts, replica_of)):
            received |= part
        numbers = sorted(received)
        return Shard(
            turns=[received[number] for number in numbers],
            numbers=np.array(numbers, np.int64),
            step_reply_lengths=table["reply_tokens"].astype(np.int64),
            ranks=self._ranks,
            hosts=self._hosts,
            reports=self._reports,
        )

    def _costs(self, table: TurnTable) -> NDArray[np.int64]:
        """About how many tokens each turn adds to a pass."""
        lengths = table["prompt_tokens"].astype(np.int64) + table["reply_tokens"]
        if self._layout.branches or self._growing_chats:
            return lengths - table["shared_tokens"]
        return lengths

    def _outgoing(self, rollouts: Rollouts, replica_of: Labels) -> dict[tuple[int, ...], dict[int, TurnTokens]]:
        """The turns that this rank holds, by the ranks that need them, and then by number."""
        first_turns = np.cumsum([0, *(len(episode.turns) for episode in rollouts.episodes)])
        outgoing: dict[tuple[int, ...], dict[int, TurnTokens]] = defaultdict(dict)
        for place, trajectory in rollouts.held().items():
            first = first_turns[place]
            replicas = replica_of[first : first_turns[place + 1]]
            for replica in np.unique(replicas).tolist():
                indexes = np.flatnonzero(replicas == replica)
                turns = [trajectory.turns[index].tokens for index in indexes]
                destinations = self._replica_ranks[replica]
                if destinations != (self._ranks.rank,):
                    turns = without_other_turns(turns)
                outgoing[destinations].update(zip((first + indexes).tolist(), turns, strict=True))
        return outgoing


def assign_replicas(costs: NDArray[np.int64], units: Labels, pools: Labels, replicas: int) -> Labels:
    """Cut each pool's units, in their order, into one run of equal cost for each replica. Return each turn's.

    A group's episodes stand together, so most groups stay on one replica, where their prefixes are shared. The ranks
    roll out runs of the same order, so most tokens are already where they are needed.
    """
    replica_of = np.empty_like(units)
    for pool in np.unique(pools):
        turns = np.flatnonzero(pools == pool)
        _, unit_of = np.unique(units[turns], return_inverse=True)
        unit_costs = np.bincount(unit_of, costs[turns])
        midpoints = np.cumsum(unit_costs) - unit_costs / 2
        replica_of[turns] = (midpoints * replicas // unit_costs.sum())[unit_of]
    return replica_of


def _episode_numbers(episodes: Sequence[Summary]) -> Labels:
    """Each turn's episode, counting only those with turns."""
    sizes = [len(episode.turns) for episode in episodes if len(episode.turns)]
    return np.arange(len(sizes)).repeat(sizes)


def _group_numbers(groups: Sequence[Group]) -> Labels:
    """Each turn's group, counting only those with turns. A step lists all episodes, and then all strategies."""
    numbers = np.arange(len(groups))
    of_episodes = numbers.repeat([len(turns_of(group.episodes)) for group in groups])
    of_strategies = numbers.repeat([len(turns_of(group.strategies)) for group in groups])
    _, renumbered = np.unique(np.concatenate([of_episodes, of_strategies]), return_inverse=True)
    return renumbered
