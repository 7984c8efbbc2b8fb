"""Which groups a step trains on, judged by their raw returns."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def spread(returns: Sequence[float]) -> float:
    """The standard deviation, rounded so that returns which differ only by rounding have none."""
    if len(returns) < 2:
        return 0.0
    return round(float(np.std(returns, ddof=1)), 9)


def dynamic_filter(
    play_round: Callable[[int], Sequence[Item]],
    returns: Callable[[Item], Sequence[float]],
    target: int,
    max_rounds: int,
) -> list[Item]:
    """Play rounds until `target` groups have mixed returns. The last round's other groups fill any shortfall."""
    mixed: list[Item] = []
    uniform: list[Item] = []
    for number in range(max_rounds):
        uniform = []
        for group in play_round(number):
            if spread(returns(group)) > 0:
                mixed.append(group)
            else:
                uniform.append(group)
        if len(mixed) >= target:
            break
    return (mixed + uniform)[:target]


def variance_filter(groups: Sequence[Sequence[float]], keep_fraction: float) -> list[int]:
    """The places of the groups whose returns differ most, in order."""
    ranked = np.argsort([-spread(returns) for returns in groups], kind="stable")
    count = max(1, math.floor(keep_fraction * len(groups) + 1e-9))
    return sorted(ranked[:count].tolist())
