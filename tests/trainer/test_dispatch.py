"""Which minibatch and which replica a turn goes to, and how batches that were rolled out ahead are stored."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arl_trainer.config.algorithm import AlgorithmConfig
from arl_trainer.core.episodes import turns_of
from arl_trainer.core.rollouts import Group, RolloutBatch, TrajectoryStore
from arl_trainer.core.tokens import TokenTree
from arl_trainer.learner.dispatch import Dispatcher, assign_replicas
from arl_trainer.learner.minibatches import choose_minibatches
from arl_trainer.learner.packing import Layout
from arl_trainer.runs.stored_rollouts import load_batches, save_batches
from tests.support.records import ALONE, batch_of, prompt_of, reply_of, trajectory, turn


def test_with_too_few_groups_minibatches_keep_units_whole_and_follow_the_seed():
    units = np.array([0, 0, 0, 1, 2, 2, 3, 3, 4, 5])
    groups = units // 3
    three = AlgorithmConfig(minibatches=3)
    chosen = choose_minibatches(units, groups, three, seed=1)
    assert all(len(set(chosen[units == unit])) == 1 for unit in units)
    assert [len(set(units[chosen == minibatch])) for minibatch in range(3)] == [2, 2, 2]
    assert chosen.tolist() == choose_minibatches(units, groups, three, seed=1).tolist()
    assert chosen.tolist() != choose_minibatches(units, groups, three, seed=2).tolist()
    assert choose_minibatches(np.array([0, 0]), np.array([0, 0]), three, seed=0).tolist() == [0, 0]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=20), st.integers(1, 40), st.integers(0, 99))
def test_minibatch_size_is_a_limit_and_cuts_few_groups(group_sizes, limit, seed):
    groups = np.arange(len(group_sizes)).repeat(group_sizes)
    chosen = choose_minibatches(np.arange(len(groups)), groups, AlgorithmConfig(minibatch_size=limit), seed)
    sizes = np.bincount(chosen)
    assert len(sizes) == math.ceil(len(groups) / limit)
    assert 1 <= sizes.min() <= sizes.max() <= limit
    if len(sizes) <= len(group_sizes):
        assert len(set(zip(groups, chosen, strict=True))) < len(group_sizes) + len(sizes)


@pytest.mark.parametrize("growing_chats", [True, False])
@pytest.mark.parametrize("settings", [{"minibatches": 4}, {"minibatches": 5}, {"minibatch_size": 30}])
def test_a_groups_prompt_is_computed_once_a_step(growing_chats, settings):
    def group(task):
        prompt = [task] * 100
        return [trajectory(turn(prompt, [number, 7]), task=task) for number in range(8)]

    batch = batch_of(*map(group, range(5)))
    layout = Layout(pack_tokens=999, branches=True, replica=0, replicas=1)
    dispatcher = Dispatcher(layout, ALONE, reports=True, growing_chats=growing_chats)
    packed = dispatcher.pack_step(batch, AlgorithmConfig(**settings), np.zeros(40, bool), seed=0)
    assert len(packed.minibatches) == settings.get("minibatches", 2)
    assert sum(minibatch.distinct_tokens for minibatch in packed.minibatches) == 5 * (100 + 8)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 2)), min_size=1, max_size=60), st.integers(1, 8))
def test_each_pool_is_balanced_to_within_a_unit_and_keeps_its_order(pairs, replicas):
    costs, pools = np.array(pairs).T
    replica_of = assign_replicas(costs, np.arange(len(costs)), pools, replicas)
    for pool in set(pools):
        own = pools == pool
        assert replica_of[own].tolist() == sorted(replica_of[own])
        loads = np.bincount(replica_of[own], costs[own], replicas)
        assert len(loads) == replicas
        assert loads.max() <= costs[own].sum() / replicas + costs[own].max()


def chat(number, turns=3):
    chance = random.Random(number)
    tree = TokenTree()
    tokens = [number, *chance.choices(range(99), k=20 * turns)]
    played = [
        turn(tokens[: 20 * n + 15], tokens[20 * n + 15 : 20 * n + 20], tree, [-chance.random()] * 5, reward=0.1 * n)
        for n in range(turns)
    ]
    return trajectory(*played, task=number, goal="é\ud800")


class Recorder:
    """The first of four ranks, in two replicas of two."""

    rank = 0

    def on_host(self):
        return self

    def gather(self, _):
        return [0, 0, 1, 1]

    def exchange(self, outgoing):
        self.outgoing = outgoing
        return [outgoing[0, 1]]


@pytest.mark.parametrize(("estimator", "growing_chats"), [("grpo", True), ("grpo", False), ("gae", False)])
def test_a_replica_is_sent_its_own_turns_and_no_others(estimator, growing_chats):
    batch = batch_of(*([chat(4 * group + n) for n in range(4)] for group in range(4)))
    ranks = Recorder()
    layout = Layout(pack_tokens=999, branches=True, replica=0, replicas=2)
    dispatcher = Dispatcher(layout, ranks, reports=True, growing_chats=growing_chats)
    algorithm = AlgorithmConfig(estimator=estimator, minibatches=2 if estimator == "gae" else 5)
    packed = dispatcher.pack_step(batch, algorithm, np.zeros(48, bool), seed=0)

    first, second = ranks.outgoing[0, 1], ranks.outgoing[2, 3]
    assert sorted([*first, *second]) == list(range(48))
    assert packed.shard.numbers.tolist() == sorted(first)
    for part in (first, second):
        trees = {id(tokens.tree): tokens.tree for tokens in part.values()}.values()
        assert sum(len(tree.logprobs) for tree in trees) == 5 * len(part)
    splits_episodes = bool({number // 3 for number in first} & {number // 3 for number in second})
    assert splits_episodes == (estimator == "grpo" and not growing_chats)


def described(held):
    turns = [(prompt_of(one), reply_of(one), one.tokens.logprobs.tolist(), one.reward) for one in held.turns]
    return held.task, held.goal, held.ending, turns, len(held.turns[0].tokens.tree.ids)


def test_stored_batches_come_back_whole_on_any_number_of_ranks(tmp_path):
    stores = [TrajectoryStore(replace(ALONE, rank=rank, size=3)) for rank in range(3)]
    originals = [chat(number) for number in range(5)] + [replace(chat(5), ending="failed")]
    *episodes, strategy, failed = (stores[number % 3].add(one) for number, one in enumerate(originals))
    groups = [Group(tuple(episodes), (strategy,), (0,) * 4)]
    for rank, store in enumerate(stores):
        batch = RolloutBatch(played=groups, kept=groups, failed=[failed], store=store)
        save_batches([batch, batch], tmp_path, replace(ALONE, rank=rank, size=3))

    for size in (1, 2, 4):
        found = []
        for rank in range(size):
            _, loaded = load_batches(tmp_path, replace(ALONE, rank=rank, size=size))
            summaries = [*loaded.trained.episodes, *loaded.failed]
            assert turns_of(summaries).tolist() == turns_of([*episodes, strategy, failed]).tolist()
            assert loaded.kept[0].followed == (0,) * 4
            found += [described(loaded.store[one]) for one in summaries if one in loaded.store]
        assert sorted(found) == [described(one) for one in originals]
