"""Rolls out failed episodes again, with the same seeds and in new workers, and waits for an outage to pass."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from arl_trainer.core.errors import Outage, UsageError
from arl_trainer.core.signals import requested_stop
from arl_trainer.core.terminal import notify
from arl_trainer.env_pool.calls import Failure
from arl_trainer.env_pool.outages import is_outage
from arl_trainer.env_pool.pool import EnvPool
from arl_trainer.rollout.agent_loop import AgentLoop

BRIEF_SECONDS = 15.0  # how long an evaluation waits on an error that does not look like an outage
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 15.0
RENEW_SECONDS = 30.0  # how often the workers are replaced again during a wait
BATCH = 4  # episodes. So few that a worker which wears out lasts through them

Attempt = Callable[[Sequence[int]], list[AgentLoop]]  # rolls out the episodes at these places
Value = TypeVar("Value")


class Retries:
    def __init__(self, pool: EnvPool, outage_seconds: float, cancelled: threading.Event) -> None:
        self._pool = pool
        self._outage_seconds = outage_seconds
        self._cancelled = cancelled
        self._has_worked = False
        self._lasting: set[tuple[str, bool]] = set()  # errors that outlasted a wait, and whether they hit most episodes

    def run(self, attempt: Attempt, count: int, *, scored: bool = False) -> list[AgentLoop]:
        """What still fails at the end is returned as it is. `scored` episodes are waited for longer."""
        results = attempt(range(count))
        began = renewed = time.monotonic()
        pause = FIRST_PAUSE
        helped = True  # whether the last round cured anything. The first needs no wait
        lost: set[int] = set()  # for good
        while failures := _failures(results, lost):
            if not helped:
                if not self._wait(list(failures.values()), count, scored, began, pause):
                    break
                pause = min(2 * pause, LONGEST_PAUSE)
            if helped or time.monotonic() - renewed > RENEW_SECONDS:
                self._pool.renew()
                renewed = time.monotonic()
            retried = self._retry(attempt, failures, lost)
            for place, result in retried.items():
                results[place] = result
            helped = any(result.failure is None for result in retried.values())
        whole = [result for result in results if result.turns and not result.failure]
        if 2 * len(whole) > count:
            self._has_worked = True
        return results

    def call(self, function: Callable[[], Value]) -> Value:
        """Wait for an outage in one of the user's own functions too."""
        deadline = time.monotonic() + self._outage_seconds
        pause = FIRST_PAUSE
        while True:
            try:
                return function()
            except UsageError as error:
                remaining = deadline - time.monotonic()
                if not is_outage(error) or remaining <= 0:
                    raise
                if pause == FIRST_PAUSE:
                    notify(f"This is retried for up to {self._outage_seconds:g} s: {error}")
            self._sleep(min(pause, remaining))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _wait(self, failures: list[Failure], count: int, scored: bool, began: float, pause: float) -> bool:
        """Pause before another round, and return True. If these failures have had their time, return False."""
        hits_most = 2 * len(failures) > count
        patience = self._patience(failures, hits_most, scored)
        remaining = patience - (time.monotonic() - began)
        if remaining <= 0:
            if patience:
                self._lasting.update((_kind(failure), hits_most) for failure in failures)
            return False
        if pause == FIRST_PAUSE:
            notify(f"{len(failures)} episode(s) fail, and are retried for up to {patience:g} s: {failures[0].message}")
        self._sleep(min(pause, remaining))
        return True

    def _retry(self, attempt: Attempt, failures: dict[int, Failure], lost: set[int]) -> dict[int, AgentLoop]:
        """Return the retries that count, and add to `lost` the episodes that get no more."""
        blameless = [place for place, failure in failures.items() if not failure.may_be_the_policys]
        retried = _again(attempt, blameless)
        for places in _suspects_by_kind(failures):
            cured = self._all_or_none(attempt, places)
            if cured is None:
                lost.update(places)
            else:
                retried |= cured
        return retried

    def _all_or_none(self, attempt: Attempt, places: list[int]) -> dict[int, AgentLoop] | None:
        """Retry episodes whose error an action may have caused.

        If the first fails again, nothing is cured yet. If it passes but a later one fails, the error comes by chance.
        Keeping the lucky retries would then give the policy a second try, so the result is None.
        """
        cured = _again(attempt, places[:1])
        if cured[places[0]].failure:
            return {}
        for first in range(1, len(places), BATCH):
            self._pool.renew()
            cured |= _again(attempt, places[first : first + BATCH])
            if any(result.failure for result in cured.values()):
                return None
        return cured

    def _patience(self, failures: list[Failure], hits_most: bool, scored: bool) -> float:
        """How many seconds these failures are retried for."""
        new = [failure for failure in failures if (_kind(failure), hits_most) not in self._lasting]
        worth_a_wait = failures if scored else new
        if any(failure.is_outage for failure in worth_a_wait):
            return self._outage_seconds
        if self._has_worked and hits_most and new:  # whatever its error, what worked before is down
            return self._outage_seconds
        if scored and new:
            return min(BRIEF_SECONDS, self._outage_seconds)
        return 0.0

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._cancelled.is_set() or requested_stop():
                raise Outage("The run was stopped while it waited for an outage to pass.")
            time.sleep(0.05)


def _failures(results: Sequence[AgentLoop], lost: set[int]) -> dict[int, Failure]:
    return {place: result.failure for place, result in enumerate(results) if result.failure and place not in lost}


def _again(attempt: Attempt, places: list[int]) -> dict[int, AgentLoop]:
    return dict(zip(places, attempt(places), strict=True))


def _suspects_by_kind(failures: dict[int, Failure]) -> list[list[int]]:
    kinds = defaultdict(list)
    for place, failure in failures.items():
        if failure.may_be_the_policys:
            kinds[_kind(failure)].append(place)
    return list(kinds.values())


def _kind(failure: Failure) -> str:
    """The exception's name, and the last line of code that it came from."""
    name = re.split(r"[:\s]", failure.message)[0]
    frames = re.findall(r'File ".*", line \d+', failure.message)
    return " ".join([name, *frames[-1:]])
