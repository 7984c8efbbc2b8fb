"""From a step's groups and the learner's passes to what the loss needs for each token."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import torch

from arl_trainer.algorithms import plugins
from arl_trainer.algorithms.outcomes import Floats, Outcomes
from arl_trainer.algorithms.penalties import penalty
from arl_trainer.algorithms.token_advantages import token_advantages
from arl_trainer.algorithms.turn_advantages import BY_TURN
from arl_trainer.config.algorithm import TOKEN_ESTIMATORS, AlgorithmConfig
from arl_trainer.config.schema import Config
from arl_trainer.core import user_functions
from arl_trainer.core.errors import UsageError
from arl_trainer.core.records import Group, Needs, Passes, Samples, episodes_of, trained_turns


def needs_of(config: AlgorithmConfig, minibatches: int) -> Needs:
    scores_with_it = config.estimator == "empg" or config.reward_kl_coef > 0
    old_policy = scores_with_it or minibatches * config.epochs > 1
    return Needs(old_policy=old_policy, reference=config.needs_reference, values=config.needs_critic)


def idle_turns(groups: Sequence[Group], config: Config) -> set[int]:
    """The trained turns that are known, before any pass, to add nothing to the gradient."""
    algorithm = config.algorithm
    if algorithm.kl_coef or algorithm.entropy_coef or algorithm.estimator not in BY_TURN.keys() - {"empg"}:
        return set()
    advantages = BY_TURN[algorithm.estimator](_outcomes(groups, config), algorithm)
    return set(np.flatnonzero((advantages == 0) | _masked(groups)).tolist())


def score(groups: Sequence[Group], passes: Passes, config: Config) -> Samples:
    turns, algorithm = trained_turns(groups), config.algorithm
    lengths, targets = np.array([len(turn.reply) for turn in turns]), None
    if user_functions.is_user_function(algorithm.estimator):
        advantages = _from_plugin(groups, config).repeat(lengths)
    elif algorithm.estimator in TOKEN_ESTIMATORS:
        advantages, targets = token_advantages(_measured(_outcomes(groups, config), passes, algorithm), algorithm)
    else:
        outcomes = _measured(_outcomes(groups, config), passes, algorithm)
        advantages = BY_TURN[algorithm.estimator](outcomes, algorithm).repeat(lengths)
    advantages[_masked(groups).repeat(lengths)] = 0
    return Samples(
        advantages=torch.from_numpy(advantages).float(),
        old_logprobs=None if passes.old_policy is None else passes.old_policy.logprobs,
        ref_logprobs=None if passes.reference is None else passes.reference.logprobs,
        rollout_logprobs=torch.from_numpy(np.fromiter(chain(*(turn.logprobs for turn in turns)), np.float32)),
        old_values=passes.values,
        value_targets=None if targets is None else torch.from_numpy(targets).float(),
    )


def _outcomes(groups: Sequence[Group], config: Config) -> Outcomes:
    algorithm, episodes = config.algorithm, episodes_of(groups)
    turns = [turn for episode in episodes for turn in episode.turns]
    counts = [len(episode.turns) for episode in episodes]
    owners = np.repeat(np.arange(len(groups)).repeat([len(group.episodes) for group in groups]), counts)
    offsets = accumulate((len(group.strategies) for group in groups), initial=0)
    followed = [offset + one for group, offset in zip(groups, offsets, strict=False) for one in group.followed]
    strategies = [(number, turn) for number, group in enumerate(groups) for turn in group.strategies]
    anchors: dict[tuple[int, str], int] = {}
    states = zip(owners.tolist(), (turn.state for turn in turns), strict=True)
    return Outcomes(
        rewards=algorithm.reward_scale * np.array([turn.reward for turn in turns], dtype=np.float64),
        penalties=np.array([penalty(turn, algorithm, config.rollout.max_tokens) for turn in turns]),
        lengths=np.array([len(turn.reply) for turn in turns]),
        groups=owners,
        episodes=np.arange(len(episodes)).repeat(counts),
        anchors=np.array([anchors.setdefault(state, len(anchors)) for state in states]),
        followed=np.repeat(followed or [0] * len(episodes), counts),
        flagged=np.array([turn.flagged for turn in turns], dtype=np.float64),
        strategy_groups=np.array([number for number, _ in strategies]),
        strategy_penalties=np.array([penalty(turn, algorithm, algorithm.strategy_tokens) for _, turn in strategies]),
    )


def _measured(outcomes: Outcomes, passes: Passes, config: AlgorithmConfig) -> Outcomes:
    if config.estimator == "empg":
        assert passes.old_policy is not None
        starts = np.cumsum(outcomes.lengths) - outcomes.lengths
        sums = np.add.reduceat(passes.old_policy.entropy.double().numpy(), starts)
        outcomes = replace(outcomes, entropies=sums / outcomes.lengths)
    if config.reward_kl_coef:
        assert passes.old_policy is not None
        assert passes.reference is not None
        outcomes = replace(outcomes, kl=(passes.old_policy.logprobs.double() - passes.reference.logprobs).numpy())
    return outcomes if passes.values is None else replace(outcomes, values=passes.values.double().numpy())


def _masked(groups: Sequence[Group]) -> np.ndarray:
    by_turn = [episode.masked for episode in episodes_of(groups) for _ in episode.turns]
    by_strategy = [all(one.masked for one in group.episodes) for group in groups for _ in group.strategies]
    return np.array(by_turn + by_strategy)


def _from_plugin(groups: Sequence[Group], config: Config) -> Floats:
    name, advantages = config.algorithm.estimator, []
    for group in groups:
        views = [plugins.view(episode, config, scale=config.algorithm.reward_scale) for episode in group.episodes]
        results = user_functions.call(name, views)
        if not hasattr(results, "__len__") or len(results) != len(views):
            raise UsageError(f"{name} gave {results!r:.200} for {len(views)} episodes. Give a list, with one for each.")
        for episode, result in zip(views, results, strict=True):
            advantages.append(np.broadcast_to(plugins.numbers(name, result, len(episode.turns)), len(episode.turns)))
    return np.concatenate(advantages)
