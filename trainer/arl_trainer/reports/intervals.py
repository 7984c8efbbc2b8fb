"""Welch's t-interval on the difference of two means, which does not assume equal variances."""

import warnings
from collections.abc import Sequence
from statistics import variance

from scipy import stats

LEVEL = 0.95


def welch_interval(values: Sequence[float], baseline: Sequence[float]) -> tuple[float, float] | None:
    """Bounds on mean(values) - mean(baseline), or None if the samples give no estimate of the noise."""
    if len(values) < 2 or len(baseline) < 2:
        return None
    if variance(values) == 0 and variance(baseline) == 0:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # scipy says so of a group whose seeds all agree
        interval = stats.ttest_ind(values, baseline, equal_var=False).confidence_interval(LEVEL)
    return float(interval.low), float(interval.high)
