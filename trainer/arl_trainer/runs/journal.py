"""What a run says and writes about each step. Every rank calls it, and the first one does the work."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from arl_trainer.config.schema import Config
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.records import Collected, Episode, Passes, Samples, UpdateStats, episodes_of, trained_turns
from arl_trainer.runs.folder import RunFolder
from arl_trainer.runs.metrics import outcome_metrics, pass_at_k, readable, training_metrics, validation_metrics
from arl_trainer.runs.progress import Log
from arl_trainer.runs.speed import speed_metrics, work_metrics

Sink = Callable[[Mapping[str, float]], None]


class Journal:
    def __init__(self, config: Config, folder: RunFolder, ranks: Ranks, log: Log, sink: Sink | None) -> None:
        self.config, self._folder, self._ranks, self._log, self._sink = config, folder, ranks, log, sink
        self._metrics: dict[str, float] = {}
        self._times: dict[str, float] = {}
        self._history: list[dict[str, Any]] = []  # on the first rank alone

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._log.phase(name)
        began = time.perf_counter()
        yield
        self._times[f"time/{name}"] = self._times.get(f"time/{name}", 0) + time.perf_counter() - began

    def record_cloning(self, step: int, episodes: Sequence[Episode], stats: UpdateStats) -> None:
        self._metrics["sft/loss"] = stats.losses[0]
        self._report_failures(episodes)
        self._log.cloned(step, self.config.sft.steps, stats.losses[0])

    def record_training(
        self, step: int, batch: Collected, passes: Passes, samples: Samples, stats: UpdateStats, probe_gap: float | None
    ) -> None:
        if not self._ranks.is_first:
            return
        self._metrics |= training_metrics(step, batch, passes, samples, stats)
        self._metrics |= work_metrics(trained_turns(batch.kept), self.config.algorithm.epochs, stats.tokens)
        if probe_gap is not None:
            self._metrics |= {"lagged_gap": self._metrics["logprob_gap"], "logprob_gap": probe_gap}
        if self.config.curriculum.stages:
            self._metrics["stage"] = self.config.curriculum.stage_at(step)
        self._report_failures(batch.failed)
        episodes = [*readable(episodes_of(batch.kept), samples), *readable(batch.failed)]
        self._folder.write_episodes("train", step, episodes)

    def record_rounding(self, noise_clipped: float) -> None:
        self._metrics["noise_clipped"] = noise_clipped

    def record_background(self, seconds: float | None) -> None:
        if seconds is not None:  # it overlaps the other phases, so it is no part of the step's time
            self._metrics["time/background"] = seconds

    def record_evaluation(self, step: int, test: Sequence[Episode], validation: Sequence[Episode]) -> None:
        if not self._ranks.is_first:
            return
        self._metrics |= outcome_metrics("eval", test) | validation_metrics(validation)
        if (k := self.config.eval.samples) > 1 and "eval/success" in self._metrics:
            self._metrics[f"eval/pass@{k}"] = pass_at_k(test, k)
        self._report_failures(test, "count as lost")
        self._folder.write_episodes("eval", step, readable(test))

    def _write_step(self, step: int, lr: float, flops_per_token: float) -> None:
        """A step that a halt cut short is written twice, and its second line replaces the first."""
        is_again = bool(self._history) and self._history[-1]["step"] == step
        earlier = self._history.pop() if is_again else {}
        times = {name: value for name, value in earlier.items() if name.startswith("time/")} | self._times
        metrics = {"step": step} | earlier | self._metrics | ({"lr": lr} if step else {}) | times
        metrics["time/step"] = (earlier.get("time/step") or 0) + sum(self._times.values())
        if not is_again:
            metrics |= speed_metrics(metrics, flops_per_token, self._ranks.device, self._ranks.size)
        self._metrics, self._times = {}, {}
        if not self._ranks.is_first:
            return
        self._history.append(metrics)
        if is_again:
            self._folder.write_metrics(self._history)
        else:
            self._folder.append_metrics(metrics)
        numbers = {name: math.nan if value is None else value for name, value in metrics.items()}
        if self._sink:
            self._sink(numbers)
        self._log.stepped(step, self.config.run.steps, numbers)

    def _report_failures(self, episodes: Sequence[Episode], fate: str = "are not trained on") -> None:
        if message := failure_message(episodes, fate):
            self._log.say(message)


def failure_message(episodes: Sequence[Episode], fate: str) -> str | None:
    failed = [episode for episode in episodes if episode.failed]
    if not failed:
        return None
    return (
        f"The environment failed in {len(failed)} episode(s), which {fate}. "
        f"The first, on task {failed[0].task}: {failed[0].last_observation}"
    )
