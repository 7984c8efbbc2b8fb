"""Plays failed episodes again, with the same seeds and in new workers, and waits for an outage to pass."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from arl_trainer.core.errors import UsageError
from arl_trainer.core.signals import requested_stop
from arl_trainer.core.terminal import notify
from arl_trainer.env_pool.calls import Failure
from arl_trainer.env_pool.outages import is_outage
from arl_trainer.env_pool.pool import EnvPool

BRIEF_SECONDS = 15.0  # how long an evaluation waits on an error that does not look like an outage
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 15.0
RENEW_SECONDS = 30.0  # how often the workers are replaced again during a wait
BATCH = 4  # episodes. So few that a worker which wears out lasts through them


class Outcome(Protocol):
    @property
    def failure(self) -> Failure | None: ...

    @property
    def turns(self) -> Sequence[object]: ...


Item = TypeVar("Item")
Result = TypeVar("Result", bound=Outcome)
Value = TypeVar("Value")


class Retries:
    def __init__(self, pool: EnvPool, outage_seconds: float) -> None:
        self._pool, self._outage_seconds = pool, outage_seconds
        self._has_worked = False
        self._lasting: set[tuple[str, bool]] = set()  # errors that outlasted a wait, and whether they hit most episodes
        self.abandoned = False  # set from another thread, to end a wait, or a play in progress

    def run(
        self, play: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], *, scored: bool = False
    ) -> list[Result]:
        """What still fails at the end is returned as it is. `scored` episodes are waited for longer."""
        results = play(items)
        began = renewed = time.monotonic()
        pause, helped = FIRST_PAUSE, True
        lost: set[int] = set()  # for good

        def again(places: list[int]) -> dict[int, Result]:
            return dict(zip(places, play([items[place] for place in places]), strict=True))

        while failures := {n: one.failure for n, one in enumerate(results) if one.failure and n not in lost}:
            if not helped:
                hits_most = 2 * len(failures) > len(items)
                patience = self._patience(list(failures.values()), hits_most, scored)
                if (remaining := patience - (time.monotonic() - began)) <= 0:
                    self._lasting.update((_kind(one), hits_most) for one in failures.values() if patience)
                    break
                if pause == FIRST_PAUSE:
                    first = next(iter(failures.values())).message
                    notify(f"{len(failures)} episode(s) fail, and are retried for up to {patience:g} s: {first}")
                self._sleep(min(pause, remaining))
                pause = min(2 * pause, LONGEST_PAUSE)
            if helped or time.monotonic() - renewed > RENEW_SECONDS:
                self._pool.renew()
                renewed = time.monotonic()
            blameless = [place for place, failure in failures.items() if not failure.may_be_the_policys]
            retried = again(blameless) if blameless else {}
            for places in _suspects_by_kind(failures):
                cured = self._all_or_none(again, places)
                lost.update(places if cured is None else ())
                retried |= cured or {}
            for place, result in retried.items():
                results[place] = result
            helped = not all(result.failure for result in retried.values())
        self._has_worked |= 2 * sum(bool(one.turns) and not one.failure for one in results) > len(items)
        return results

    def call(self, function: Callable[[], Value]) -> Value:
        """Wait for an outage in one of the user's own functions too."""
        deadline, pause = time.monotonic() + self._outage_seconds, FIRST_PAUSE
        while True:
            try:
                return function()
            except UsageError as error:
                if not is_outage(error) or (remaining := deadline - time.monotonic()) <= 0:
                    raise
                if pause == FIRST_PAUSE:
                    notify(f"This is retried for up to {self._outage_seconds:g} s: {error}")
            self._sleep(min(pause, remaining))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _all_or_none(
        self, again: Callable[[list[int]], dict[int, Result]], places: list[int]
    ) -> dict[int, Result] | None:
        """Retry episodes whose error an action may have caused.

        If the first fails again, nothing is cured yet. If it passes but a later one fails, the error comes by chance.
        Keeping the lucky retries would then give the policy a second try, so the result is None.
        """
        cured = again(places[:1])
        if cured[places[0]].failure:
            return {}
        for first in range(1, len(places), BATCH):
            self._pool.renew()
            cured |= again(places[first : first + BATCH])
            if any(result.failure for result in cured.values()):
                return None
        return cured

    def _patience(self, failures: list[Failure], hits_most: bool, scored: bool) -> float:
        new = [failure for failure in failures if (_kind(failure), hits_most) not in self._lasting]
        if any(failure.is_outage for failure in (failures if scored else new)):
            return self._outage_seconds
        if self._has_worked and hits_most and new:  # whatever its error, what worked before is down
            return self._outage_seconds
        return min(BRIEF_SECONDS, self._outage_seconds) if scored and new else 0.0

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self.abandoned or requested_stop():
                raise UsageError("The run was stopped while it waited for an outage to pass.")
            time.sleep(0.05)


def _suspects_by_kind(failures: dict[int, Failure]) -> list[list[int]]:
    kinds = defaultdict(list)
    for place, failure in failures.items():
        if failure.may_be_the_policys:
            kinds[_kind(failure)].append(place)
    return list(kinds.values())


def _kind(failure: Failure) -> str:
    """The exception's name, and the last line of code that it came from."""
    name = re.split(r"[:\s]", failure.message)[0]
    return " ".join([name, *re.findall(r'File ".*", line \d+', failure.message)[-1:]])
