"""Chooses the turns of each of a step's minibatches."""

import random

import numpy as np
from numpy.typing import NDArray

from arl_trainer.config.algorithm import AlgorithmConfig

Labels = NDArray[np.int64]  # one for each of a step's turns


def choose_minibatches(units: Labels, groups: Labels, algorithm: AlgorithmConfig, seed: int) -> Labels:
    """Return each turn's minibatch. A unit's turns always stay together. Units and groups are numbered from 0.

    A group stays whole too where there are enough, since its prompt is computed once for each minibatch that has it.
    """
    count = algorithm.minibatch_count(int(units.max()) + 1)
    if not algorithm.whole_groups or groups.max() + 1 < count:
        return _shuffled(units, seed) % count

    _, first_turns = np.unique(units, return_index=True)
    place_of_group = _shuffled(groups, seed)
    dealt = place_of_group % count
    largest = np.bincount(dealt[first_turns]).max()
    if not algorithm.minibatch_size or largest <= algorithm.minibatch_size:
        return dealt

    # Whole groups would pass the limit. Equal runs of the shuffled groups cut only one group between two minibatches.
    place_of_unit = place_of_group[first_turns].argsort(kind="stable").argsort()
    return place_of_unit[units] * count // len(first_turns)


def _shuffled(labels: Labels, seed: int) -> Labels:
    """The same labels under new numbers, in a random order."""
    order = list(range(labels.max() + 1))
    random.Random(seed).shuffle(order)
    return np.argsort(order)[labels]
