"""Intervals and pass@k. Each task is given as its episodes' successes."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance, stdev

from scipy import stats

CONFIDENCE = 0.95

Tasks = Sequence[Sequence[bool]]


def success_interval(tasks: Tasks) -> tuple[float, float]:
    """Wilson's interval for the share of episodes won, on as many independent episodes as they are worth."""
    share = fmean(won for task in tasks for won in task)
    count = effective_count(tasks)
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = share + z * z / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    scale = 1 + z * z / count
    low = 0.0 if share == 0 else (centre - margin) / scale  # exact at the ends, where the formula leaves rounding
    high = 1.0 if share == 1 else (centre + margin) / scale
    return low, high


def mean_interval(means: Sequence[float]) -> list[float] | None:
    """Student's interval for the mean of the tasks' own means. One task gives none."""
    if len(means) < 2:
        return None
    t = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(means) - 1))
    margin = t * stdev(means) / math.sqrt(len(means))
    return [fmean(means) - margin, fmean(means) + margin]


def effective_count(tasks: Tasks) -> float:
    """How many independent episodes these are worth.

    A task whose episodes all agree is worth one. The less tasks differ, the nearer to one each episode is worth.
    """
    episodes = sum(len(task) for task in tasks)
    whole_tasks = episodes**2 / sum(len(task) ** 2 for task in tasks)  # Kish's count, for unequal weights
    rates = [0.0, 1.0, *map(fmean, tasks)]  # the two extra keep a few tasks that agree by chance from looking certain
    mean = fmean(rates)
    return min(episodes, whole_tasks * mean * (1 - mean) / pvariance(rates))


def pass_at(tasks: Tasks, k: int) -> float | None:
    """The chance that k episodes of a task hold a win, estimated without bias from the tasks that have k or more."""
    chances = []
    for task in tasks:
        if len(task) >= k:
            all_lose = math.comb(task.count(False), k) / math.comb(len(task), k)
            chances.append(1 - all_lose)
    return fmean(chances) if chances else None
