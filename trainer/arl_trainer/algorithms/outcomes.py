"""A step's batch as flat float64 arrays, and the operations that the estimators are built from."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]

TIE = 1e-12  # scores this close, relative to their size, differ only by the order of a sum


def _nothing() -> Floats:
    return np.empty(0)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Outcomes:
    """The episodes' turns, each episode's in order and together. An estimator reads only the fields that it needs."""

    rewards: Floats  # [turns], already scaled
    penalties: Floats  # [turns]
    lengths: Ids  # [turns]
    groups: Ids  # [turns]
    episodes: Ids  # [turns]
    anchors: Ids  # [turns], equal for the turns of one group that start from the same state
    entropies: Floats = field(default_factory=_nothing)  # [turns]
    values: Floats = field(default_factory=_nothing)  # [tokens]
    kl: Floats = field(default_factory=_nothing)  # [tokens], the old policy's log-ratio to the reference

    @property
    def continues(self) -> NDArray[np.bool_]:
        """Whether each turn has another after it in its episode."""
        continues = np.zeros(len(self.episodes), np.bool_)
        continues[:-1] = self.episodes[1:] == self.episodes[:-1]
        return continues

    def returns(self) -> tuple[Ids, Ids, Floats]:
        """Each episode's first turn, each turn's episode, and each episode's return."""
        _, first_turns, episode_of = np.unique(self.episodes, return_index=True, return_inverse=True)
        returns = np.bincount(episode_of, self.rewards).astype(np.float64)
        return first_turns, episode_of, returns

    def of_turns(self, turns: Ids) -> "Outcomes":
        """Only these turns, which must be whole episodes."""
        return Outcomes(
            rewards=self.rewards[turns],
            penalties=self.penalties[turns],
            lengths=self.lengths[turns],
            groups=self.groups[turns],
            episodes=self.episodes[turns],
            anchors=self.anchors[turns],
        )


def standardise(scores: Floats, pools: Ids, *, divide: bool = True) -> Floats:
    """Centre each pool's scores, and divide by their standard deviation. A pool of equal scores gives exactly 0."""
    _, first, pool_of, counts = np.unique(pools, return_index=True, return_inverse=True, return_counts=True)
    offsets = offsets_from(scores, scores[first][pool_of])
    means = np.bincount(pool_of, offsets) / counts
    centred = offsets - means[pool_of]
    if not divide:
        return centred
    deviations = np.sqrt(np.bincount(pool_of, centred**2) / np.maximum(counts - 1, 1))
    return centred / (deviations[pool_of] + 1e-6)


def offsets_from(scores: Floats, origin: Floats | float) -> Floats:
    """The differences, with exactly 0 for those that are only rounding."""
    offsets = scores - origin
    offsets[np.abs(offsets) <= TIE * np.abs(scores)] = 0
    return offsets


def discounted(terms: Floats, factors: Floats) -> Floats:
    """y[t] = terms[t] + factors[t] * y[t + 1], where a factor of 0 ends a run. Each pass doubles the reach."""
    sums = terms.copy()
    factors = factors.copy()
    reach = 1
    while factors.any():
        sums[:-reach] += factors[:-reach] * sums[reach:]
        factors[:-reach] *= factors[reach:]
        reach *= 2
    return sums


def following(values: Floats) -> Floats:
    """Each entry's next one, and 0 for the last."""
    shifted = np.zeros_like(values)
    shifted[:-1] = values[1:]
    return shifted
