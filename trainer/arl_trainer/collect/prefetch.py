"""Hands the loop each step's batch. With a lag, a later batch is rolled out while the learner trains."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from arl_trainer.collect.collector import Collector
from arl_trainer.core.rollouts import RolloutBatch
from arl_trainer.runs.stored_rollouts import load_batches, save_batches


class Prefetcher:
    """The batch of step s is sampled by the weights of step s - 1 - lag, however long anything takes.

    Every rank calls each method together. The collector's ranks must be a group of their own, which its thread uses.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._lag = collector.rollout.lag or 0
        self._ahead: deque[RolloutBatch] = deque()
        self._thread = ThreadPoolExecutor(1, "rollouts")
        self._running: Future[tuple[RolloutBatch, float]] | None = None

    def take(self, step: int) -> RolloutBatch:
        if not self._lag:
            return self._collector.batch(step)
        while len(self._ahead) < self._lag:  # at the start of a run, or after an outage
            self._ahead.append(self._collector.batch(step + len(self._ahead)))
        batch = self._ahead[0]  # it stays until it has been trained on, in case the run has to save before that
        probe = self._collector.probe(step, batch)
        self._running = self._thread.submit(self._timed_batch, step + self._lag)
        return replace(batch, probe=probe)

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def wait(self) -> float:
        """Wait until the engine is free, and return how long it rolled out in the background."""
        assert self._running is not None
        running = self._running
        self._running = None
        self._ahead.popleft()
        batch, seconds = running.result()
        self._ahead.append(batch)
        return seconds

    def save(self, checkpoint: Path) -> None:
        """The weights that sampled these batches are gone, so they belong to the checkpoint."""
        if self._lag:
            save_batches(self._ahead, checkpoint, self._collector.ranks)

    def load(self, checkpoint: Path) -> None:
        if self._lag:
            self._ahead = deque(load_batches(checkpoint, self._collector.ranks))

    def close(self) -> None:
        cancelled = self._collector.runner.scheduler.cancelled
        cancelled.set()
        self._thread.shutdown()
        cancelled.clear()

    def _timed_batch(self, step: int) -> tuple[RolloutBatch, float]:
        began = time.perf_counter()
        batch = self._collector.batch(step)
        return batch, time.perf_counter() - began
