"""Recognises a task by how it starts, since seeds alone do not show that two tasks are the same."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from arl_trainer.env_pool.calls import Observation


class Start(NamedTuple):
    """Two digests of a first observation."""

    shown: str  # of what the model sees
    exact: str  # of that and the environment's state


@dataclass(frozen=True, slots=True)
class HeldOut:
    """The starts of the test tasks, which training must not play."""

    digests: frozenset[str] = frozenset()
    training_digest: str = ""  # of a sample of the training tasks, by which a resume sees that they have changed

    def __contains__(self, start: Start | None) -> bool:
        return start is not None and not self.digests.isdisjoint(start)


def start_of(seen: Observation) -> Start:
    task = "" if seen.task in (None, seen.text) else seen.task
    shown = " ".join(f"{seen.instructions} {task} {seen.text}".split())
    return Start(digest(shown), digest(f"{shown}\n{seen.state}"))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
