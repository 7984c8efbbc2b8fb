"""The estimators that join an episode's action tokens, and give each its own advantage."""

import numpy as np

from arl_trainer.algorithms.outcomes import Floats, Ids, Outcomes, discounted, following, offsets_from
from arl_trainer.config.algorithm import AlgorithmConfig
from arl_trainer.core.shard import Shard


def token_advantages(outcomes: Outcomes, shard: Shard, config: AlgorithmConfig) -> tuple[Floats, Floats | None]:
    """Return the advantages of the shard's episodes, and the critic's targets if there is a critic."""
    advantages = _BY_TOKEN[config.estimator](outcomes, config)
    targets = advantages + outcomes.values if config.needs_critic else None
    if config.whiten:
        advantages = _whitened(advantages, shard)
    return advantages, targets


def _whitened(advantages: Floats, shard: Shard) -> Floats:
    """Over the whole step's tokens. Equal advantages give exactly 0."""
    holds_first_turn = 0 in shard.numbers[:1]
    first = shard.total(advantages[0] if holds_first_turn else 0.0)
    offsets = offsets_from(advantages, first)
    own_sum = np.cumsum(offsets)[-1] if len(offsets) else 0.0
    centred = offsets - shard.total(own_sum) / shard.step_tokens
    variance = shard.total(float(centred @ centred)) / max(shard.step_tokens - 1, 1)
    return centred / np.sqrt(variance + 1e-8)


def _reinforce(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    return discounted(_token_rewards(outcomes, config), _token_discounts(outcomes, config))


def _gae(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    rewards = _token_rewards(outcomes, config)
    return _estimate(rewards, outcomes.values, _token_discounts(outcomes, config), config.lam)


def _bilevel_gae(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    """GAE across the turns gives each one's return, and GAE within a turn spreads that over its tokens."""
    last_tokens = _last_tokens(outcomes)
    turn_values = outcomes.values[last_tokens]
    turn_discounts = np.where(outcomes.continues, config.turn_gamma, 0.0)
    turn_advantages = _estimate(outcomes.rewards - outcomes.penalties, turn_values, turn_discounts, config.lam)

    rewards = np.zeros_like(outcomes.values)
    rewards[last_tokens] = turn_advantages + turn_values
    discounts = np.full_like(outcomes.values, config.gamma)
    discounts[last_tokens] = 0
    return _estimate(rewards, outcomes.values, discounts, config.lam)


_BY_TOKEN = {"reinforce++": _reinforce, "gae": _gae, "bilevel-gae": _bilevel_gae}


def _estimate(rewards: Floats, values: Floats, discounts: Floats, lam: float) -> Floats:
    td_errors = rewards + discounts * following(values) - values
    return discounted(td_errors, discounts * lam)


def _token_rewards(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    """Each token pays its KL, and a turn's last one gets the turn's reward."""
    if config.reward_kl_coef:
        rewards = -config.reward_kl_coef * outcomes.kl
    else:
        rewards = np.zeros(outcomes.lengths.sum())
    rewards[_last_tokens(outcomes)] += outcomes.rewards - outcomes.penalties
    return rewards


def _token_discounts(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    """0 at each episode's last token."""
    discounts = np.full(outcomes.lengths.sum(), config.gamma, np.float64)
    discounts[_last_tokens(outcomes)[~outcomes.continues]] = 0
    return discounts


def _last_tokens(outcomes: Outcomes) -> Ids:
    return np.cumsum(outcomes.lengths) - 1
