"""Steps many episodes' environments at once, and hands back their answers as they come."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from arl_envs.errors import SetupError
from arl_envs.registry import find
from arl_trainer.core.errors import UsageError
from arl_trainer.env_pool.calls import EnvSpec, Failure, Make, Observation, Release, Reset, Step, Traits
from arl_trainer.env_pool.host import Host, describe
from arl_trainer.env_pool.worker import Worker

DEFAULT_TIMEOUT = 120.0
FEWEST_WORKERS = 2
MOST_WORKERS = 16
BLOCK_SECONDS = 0.1
_PROBE = -1  # the key of an instance that is made only for its traits


class InProcess:
    """Runs environments in the trainer's process, behind a Worker's interface. Its calls have no time limit."""

    call_began = None

    def __init__(self) -> None:
        self._host = Host()

    def make(self, call: Make, timeout: float) -> Future[Any]:
        return self.play(call)

    def play(self, call: Make | Reset | Step) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(self._host.answer(call))
        return done

    def release(self, key: int) -> None:
        self._host.answer(Release(key=key))

    def renew(self) -> None:
        with suppress(Exception):  # an instance that has gone bad may fail to close too
            self._host.close()

    def close(self) -> None:
        self._host.close()


Place = Worker | InProcess  # where an episode's environment runs


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The limits of [env]. None leaves one to the environment, or to its default."""

    workers: int | None = None
    timeout: float | None = None
    episodes_per_worker: int | None = None


@dataclass(frozen=True, slots=True)
class _Asked:
    """A call whose answer has not been handed back yet."""

    future: Future[Any]
    then_reset: Reset | None = None  # after a Make, the call that follows it

    @property
    def is_answered(self) -> bool:
        """A Make that went well is no answer, since the episode's reset is still to come."""
        if not self.future.done():
            return False
        return self.then_reset is None or isinstance(self.future.result(), Failure)


class EnvPool:
    """Places episodes on workers. `begin` and `step` ask without waiting, and `answers` collects the results."""

    def __init__(self, limits: Limits, *, patience: float = 0.0) -> None:
        """Calls quicker than `patience` seconds are answered together, in the order asked, whatever their timing."""
        self._limits = limits
        self._patience = patience
        self._local = InProcess()
        self._workers: list[Worker] = []
        self._places: dict[int, Place] = {}  # of the episodes in progress, by key
        self._waiting: dict[Place, deque[tuple[EnvSpec, Reset]]] = defaultdict(deque)  # for room in their place
        self._asked: dict[int, _Asked] = {}
        self.traits = cache(self._traits)
        self._declared = cache(declared)
        self._timeout = cache(partial(call_timeout, given=limits.timeout))

    def begin(self, episodes: Sequence[tuple[EnvSpec, Reset]]) -> None:
        """Start episodes. Neighbours share a worker, so that a group shares what that has cached of its task."""
        assigned: dict[Place, int] = defaultdict(int)
        for number, (spec, reset) in enumerate(episodes):
            places = self._places_for(spec)
            place = places[number * len(places) // len(episodes)]
            assigned[place] += 1
            self._waiting[place].append((spec, reset))
            limit = self._limits.episodes_per_worker or self._declared(spec.name, "episodes_per_worker")
            if not limit or assigned[place] <= limit:
                self._admit(place)

    def step(self, call: Step) -> None:
        self._asked[call.key] = _Asked(self._places[call.key].play(call))

    def end(self, key: int) -> None:
        """Release an episode's instance, and let a waiting episode take its room."""
        place = self._places.pop(key)
        place.release(key)
        if self._waiting[place]:
            self._admit(place)

    def cancel(self, keys: Collection[int]) -> None:
        """End these episodes wherever they are. A call in progress runs on, and its answer is dropped."""
        for place, waiting in self._waiting.items():
            self._waiting[place] = deque((spec, reset) for spec, reset in waiting if reset.key not in keys)
        for key in keys:
            self._asked.pop(key, None)
            if key in self._places:
                self.end(key)

    def answers(self, *, block: bool) -> list[tuple[int, Observation | Failure]]:
        """The answers that have arrived, with their keys. With `block`, wait a moment if there is none."""
        while True:
            self._send_resets()
            pending = {key: asked.future for key, asked in self._asked.items() if not asked.is_answered}
            if not any(self._is_quick(self._places[key]) for key in pending):
                break
            wait(pending.values(), self._patience / 10, FIRST_COMPLETED)
        ready = [key for key in self._asked if key not in pending]
        if block and not ready:
            wait(pending.values(), BLOCK_SECONDS, FIRST_COMPLETED)
        return [(key, self._asked.pop(key).future.result()) for key in ready]

    def renew(self) -> None:
        """Replace the workers and their instances, which may have gone bad. No episode may be in progress."""
        self._local.renew()
        for worker in self._workers:
            worker.renew()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
        self._local.close()

    def _send_resets(self) -> None:
        """Reset each episode whose instance has been made."""
        for key, asked in self._asked.items():
            if asked.then_reset is not None and asked.future.done() and not asked.is_answered:
                self._asked[key] = _Asked(self._places[key].play(asked.then_reset))

    def _is_quick(self, place: Place) -> bool:
        """Whether the call in progress there is still worth waiting for."""
        if self._patience <= 0:
            return False
        began = place.call_began
        return began is None or time.monotonic() - began < self._patience

    def _admit(self, place: Place) -> None:
        """Start the episode that has waited longest for this place."""
        spec, reset = self._waiting[place].popleft()
        self._places[reset.key] = place
        made = place.make(Make(key=reset.key, spec=spec), self._timeout(spec.name))
        self._asked[reset.key] = _Asked(made, then_reset=reset)

    def _traits(self, spec: EnvSpec) -> Traits:
        place = self._places_for(spec)[0]
        answer = place.make(Make(key=_PROBE, spec=spec), self._timeout(spec.name)).result()
        place.release(_PROBE)
        if isinstance(answer, Failure):
            raise UsageError(answer.message)
        return answer

    def _places_for(self, spec: EnvSpec) -> Sequence[Place]:
        in_process = self._declared(spec.name, "in_process")
        count = self._limits.workers
        if count is None:
            count = 0 if in_process else _default_workers()
        if count == 0:
            return [self._local]
        while len(self._workers) < count:
            self._workers.append(Worker())  # its process starts at its first call
        return self._workers[:count]


def _default_workers() -> int:
    """This rank's share of the node's cores."""
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MOST_WORKERS, max(FEWEST_WORKERS, cores))


def call_timeout(name: str, given: float | None) -> float:
    """Seconds that a reset or a step may take: the user's limit, or the environment's own, or the default."""
    return given or declared(name, "call_timeout") or DEFAULT_TIMEOUT


def declared(name: str, attribute: str) -> Any:
    """An attribute of an environment's class, or None if it has none."""
    try:
        return getattr(find(name), attribute, None)
    except SetupError as error:
        raise UsageError(str(error)) from None
    except Exception as error:
        raise UsageError(f"{name} cannot be imported: {describe(error)}") from None
