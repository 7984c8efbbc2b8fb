"""Plays failed episodes again, with the same seeds and in new workers, and waits for an outage to pass."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from arl_trainer.errors import UsageError
from arl_trainer.hosting.calls import Failure
from arl_trainer.hosting.pool import Pool
from arl_trainer.signals import requested_stop
from arl_trainer.terminal import notify

BRIEF_SECONDS = 15.0  # how long an evaluation waits on an error that does not look like an outage
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 15.0
RENEW_SECONDS = 30.0  # how often the workers are replaced again during a wait
PROBED = 0.02  # of the episodes


class Outcome(Protocol):
    @property
    def failure(self) -> Failure | None: ...

    @property
    def turns(self) -> Sequence[object]: ...


Item = TypeVar("Item")
Result = TypeVar("Result", bound=Outcome)


class Retries:
    def __init__(self, pool: Pool, outage_seconds: float) -> None:
        self._pool, self._outage_seconds = pool, outage_seconds
        self._has_worked = False
        self._lasting: set[str] = set()  # the kinds of error that have outlasted a wait
        self.abandoned = False  # set from another thread, to end a wait, or a play in progress

    def run(
        self, play: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], *, scored: bool = False
    ) -> list[Result]:
        """What still fails at the end is returned as it is. `scored` episodes are waited for longer."""
        results = play(items)
        began = renewed = time.monotonic()
        pause, helped = FIRST_PAUSE, True
        cured: set[str] = set()  # the kinds of error that a retry has cured
        while failures := {place: one.failure for place, one in enumerate(results) if one.failure}:
            if not helped:
                patience = self._patience(list(failures.values()), len(items), scored)
                if (remaining := patience - (time.monotonic() - began)) <= 0:
                    self._lasting.update(map(_kind, failures.values()) if patience else ())
                    break
                if pause == FIRST_PAUSE:
                    first = next(iter(failures.values())).message
                    notify(f"{len(failures)} episode(s) fail, and are retried for up to {patience:g} s: {first}")
                self._sleep(min(pause, remaining))
                pause = min(2 * pause, LONGEST_PAUSE)
            if helped or time.monotonic() - renewed > RENEW_SECONDS:
                self._pool.renew_failed()
                renewed = time.monotonic()
            places = _worth_a_retry(failures, cured, max(1, int(PROBED * len(items))))
            for place, result in zip(places, play([items[place] for place in places]), strict=True):
                results[place] = result
            recovered = {_kind(failures[place]) for place in places if not results[place].failure}
            helped = bool(recovered)
            cured |= recovered
        self._has_worked |= 2 * sum(bool(one.turns) and not one.failure for one in results) > len(items)
        return results

    def _patience(self, failures: list[Failure], total: int, scored: bool) -> float:
        new = [failure for failure in failures if _kind(failure) not in self._lasting]
        if any(failure.is_outage for failure in (failures if scored else new)):
            return self._outage_seconds
        if self._has_worked and 2 * len(new) > total:  # whatever its error, what worked before is down
            return self._outage_seconds
        return min(BRIEF_SECONDS, self._outage_seconds) if scored and new else 0.0

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self.abandoned or requested_stop():
                raise UsageError("The run was stopped while it waited for its environment.")
            time.sleep(0.05)


def _worth_a_retry(failures: dict[int, Failure], cured: set[str], probes: int) -> list[int]:
    """What an action caused would only happen again. So a few of each such kind go first, and the rest if they pass."""
    places, probed = [], Counter[str]()
    for place, failure in failures.items():
        probed[kind := _kind(failure)] += 1
        if not failure.may_be_the_policys or kind in cured or probed[kind] <= probes:
            places.append(place)
    return places


def _kind(failure: Failure) -> str:
    """The exception's name, and the last line of code that it came from."""
    name = re.split(r"[:\s]", failure.message)[0]
    return " ".join([name, *re.findall(r'File ".*", line \d+', failure.message)[-1:]])
