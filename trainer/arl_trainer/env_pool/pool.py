"""Steps many episodes' environments at once, and hands back their answers as they come."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Sequence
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
MOST_WORKERS = 16
_PROBE = -1


class InProcess:
    """Stands where a worker would. Its calls have no time limit."""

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


Place = Worker | InProcess


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """None takes the environment's own."""

    workers: int | None = None
    timeout: float | None = None
    episodes_per_worker: int | None = None


class EnvPool:
    def __init__(self, limits: Limits, *, patience: float = 0.0) -> None:
        """Calls quicker than `patience` seconds are answered together, in the order asked, whatever their timing."""
        self._limits, self._patience = limits, patience
        self._local, self._workers = InProcess(), list[Worker]()
        self._places: dict[int, Place] = {}
        self._waiting: dict[Place, deque[tuple[EnvSpec, Reset]]] = defaultdict(deque)
        self._asked: dict[int, tuple[Future[Any], Reset | None]] = {}  # with the reset that follows a Make
        self.traits, self._declared = cache(self._traits), cache(declared)
        self._timeout = cache(partial(call_timeout, given=limits.timeout))

    def begin(self, episodes: Sequence[tuple[EnvSpec, Reset]]) -> None:
        """Neighbours share a worker, so that a group's episodes share what it has cached of their task."""
        live: dict[Place, int] = defaultdict(int)
        for number, (spec, reset) in enumerate(episodes):
            places = self._places_for(spec)
            place = places[number * len(places) // len(episodes)]
            most = self._limits.episodes_per_worker or self._declared(spec.name, "episodes_per_worker")
            live[place] += 1
            self._waiting[place].append((spec, reset))
            if live[place] <= (most or len(episodes)):
                self._admit(place)

    def step(self, call: Step) -> None:
        self._asked[call.key] = self._places[call.key].play(call), None

    def end(self, key: int) -> None:
        place = self._places.pop(key)
        place.release(key)
        if self._waiting[place]:
            self._admit(place)

    def answers(self, *, block: bool) -> list[tuple[int, Observation | Failure]]:
        """With `block`, wait a moment for the first."""
        while True:
            for key, (future, reset) in self._asked.items():
                if reset is not None and future.done() and not isinstance(future.result(), Failure):
                    self._asked[key] = self._places[key].play(reset), None
            pending = [(key, future) for key, (future, reset) in self._asked.items() if reset or not future.done()]
            pending = [(key, future) for key, future in pending if not _failed(future)]
            if not any(self._is_quick(self._places[key]) for key, _ in pending):
                break
            wait([future for _, future in pending], self._patience / 10, FIRST_COMPLETED)
        ready = self._asked.keys() - {key for key, _ in pending}
        if block and not ready:
            wait([future for _, future in pending], 0.1, FIRST_COMPLETED)
        return [(key, self._asked.pop(key)[0].result()) for key in list(self._asked) if key in ready]

    def renew(self) -> None:
        """Replace the workers and their instances, which may have gone bad. No episode may be in progress."""
        self._local.renew()
        for worker in self._workers:
            worker.renew()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
        self._local.close()

    def _is_quick(self, place: Place) -> bool:
        began = place.call_began
        return self._patience > 0 and (began is None or time.monotonic() - began < self._patience)

    def _admit(self, place: Place) -> None:
        spec, reset = self._waiting[place].popleft()
        self._places[reset.key] = place
        self._asked[reset.key] = place.make(Make(key=reset.key, spec=spec), self._timeout(spec.name)), reset

    def _traits(self, spec: EnvSpec) -> Traits:
        place = self._places_for(spec)[0]
        answer = place.make(Make(key=_PROBE, spec=spec), self._timeout(spec.name)).result()
        place.release(_PROBE)
        if isinstance(answer, Failure):
            raise UsageError(answer.message)
        return answer

    def _places_for(self, spec: EnvSpec) -> Sequence[Place]:
        count, in_process = self._limits.workers, self._declared(spec.name, "in_process")
        if count is None:
            cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            count = 0 if in_process else min(MOST_WORKERS, max(2, cores))
        self._workers += [Worker() for _ in range(count - len(self._workers))]  # a process starts at its first call
        return self._workers[:count] or [self._local]


def _failed(future: Future[Any]) -> bool:
    return future.done() and isinstance(future.result(), Failure)


def call_timeout(name: str, given: float | None) -> float:
    return given or declared(name, "call_timeout") or DEFAULT_TIMEOUT


def declared(name: str, attribute: str) -> Any:
    try:
        return getattr(find(name), attribute, None)
    except SetupError as error:
        raise UsageError(str(error)) from None
    except Exception as error:
        raise UsageError(f"{name} cannot be imported: {describe(error)}") from None
