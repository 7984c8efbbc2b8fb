"""Hands the loop each step's batch. With a lag, a later batch is played while the learner trains."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from arl_trainer.collect.collector import Collector
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.records import Collected

_BATCHES = TypeAdapter(list[Collected])
_FILE = "batches.json"


class Supply:
    """The batch of step s is sampled by the weights of step s - 1 - lag, however long anything takes."""

    def __init__(self, collector: Collector) -> None:
        self._collector, self._ranks, self._lag = collector, collector.ranks, collector.config.rollout.lag or 0
        self._alone = replace(collector, ranks=Ranks(0, 1, collector.ranks.device))  # it calls no collective
        self._ahead: deque[Collected] = deque()
        self._thread = ThreadPoolExecutor(1, "rollouts")
        self._playing: Future[tuple[Collected, float]] | None = None

    def take(self, step: int) -> Collected:
        if not self._lag:
            return self._collector.batch(step)
        while len(self._ahead) < self._lag:  # at the start of a run, or after an outage
            self._ahead.append(self._collector.batch(step + len(self._ahead)))
        batch = self._ahead[0]  # it stays until it has been trained on, in case the run has to save before that
        batch = replace(batch, probe=self._collector.probe(step, batch))
        if self._ranks.is_first:
            self._playing = self._thread.submit(self._play, step + self._lag)
        return batch

    def settle(self) -> float | None:
        """Wait until the engine is free, and return how long it played in the background."""
        if not self._lag:
            return None
        self._ahead.popleft()
        batch, seconds = self._ranks.agreed(self._played)
        self._ahead.append(batch)
        return float(seconds)

    def save(self, folder: Path) -> None:
        """The weights that played these batches are gone, so they belong to the checkpoint."""
        if self._lag and self._ranks.is_first:
            (folder / _FILE).write_bytes(_BATCHES.dump_json(list(self._ahead)))

    def load(self, folder: Path) -> None:
        if self._lag:
            self._ahead = deque(_BATCHES.validate_json((folder / _FILE).read_bytes()))

    def close(self) -> None:
        self._collector.player.retries.abandoned = True
        self._thread.shutdown()
        self._collector.player.retries.abandoned = False

    def _played(self) -> tuple[Collected, float]:
        assert self._playing is not None
        return self._playing.result()

    def _play(self, step: int) -> tuple[Collected, float]:
        began = time.perf_counter()
        return self._alone.batch(step), time.perf_counter() - began
