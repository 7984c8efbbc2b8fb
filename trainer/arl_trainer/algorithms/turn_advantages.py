"""The estimators that compare a task's episodes, and give each turn one advantage."""

import numpy as np

from arl_trainer.algorithms.outcomes import Floats, Outcomes, discounted, following, standardise
from arl_trainer.config.algorithm import AlgorithmConfig


def grpo(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    return _within_groups(outcomes, config.pool, divide=config.scale_by_std)


def dr_grpo(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    return _within_groups(outcomes, config.pool, divide=False)


def rloo(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    """A score's distance from the mean of the n - 1 others is n / (n - 1) times that from the mean of all."""
    _, group_of = np.unique(outcomes.groups, return_inverse=True)
    last_turns = ~outcomes.continues
    group_sizes = np.bincount(group_of[last_turns])[group_of]
    return _within_groups(outcomes, "episodes", divide=False) * group_sizes / np.maximum(group_sizes - 1, 1)


def gigpo(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    """GRPO's advantage, plus one against the group's other turns from the same state."""
    discounts = np.where(outcomes.continues, config.gamma, 0.0)
    scores = discounted(outcomes.rewards, discounts) - outcomes.penalties
    by_step = standardise(scores, outcomes.anchors, divide=config.scale_by_std)
    return grpo(outcomes, config) + config.step_weight * by_step


def empg(outcomes: Outcomes, config: AlgorithmConfig) -> Floats:
    """GRPO's advantage, scaled up for confident turns, with a bonus for leading to a confident one."""
    uncertainty = (outcomes.entropies - outcomes.entropies.min()) / (np.ptp(outcomes.entropies) + 1e-8)
    confidence = np.exp(-config.empg_k * uncertainty)
    scale = confidence / (confidence.mean() + 1e-8)
    next_confidence = np.exp(-config.empg_k_next * following(uncertainty))
    bonus = np.where(outcomes.continues, next_confidence, 0.0)
    shaped = scale * grpo(outcomes, config) + config.empg_zeta * bonus
    return shaped - shaped.mean()


BY_TURN = {"grpo": grpo, "dr-grpo": dr_grpo, "rloo": rloo, "gigpo": gigpo, "empg": empg}


def _within_groups(outcomes: Outcomes, pool: str, *, divide: bool) -> Floats:
    first_turns, episode_of, returns = outcomes.returns()
    if pool == "turns":
        return standardise(returns[episode_of] - outcomes.penalties, outcomes.groups, divide=divide)
    scores = np.subtract(returns, np.bincount(episode_of, outcomes.penalties), dtype=np.float64)
    return standardise(scores, outcomes.groups[first_turns], divide=divide)[episode_of]
