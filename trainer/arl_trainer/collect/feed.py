"""Draws a run's tasks, and keeps the test tasks out of training and validation."""

from dataclasses import dataclass

from arl_trainer.collect.tasks import TaskSampler
from arl_trainer.core.errors import Halt
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.rollouts import in_order
from arl_trainer.rollout.agent_loop import EpisodeSpec
from arl_trainer.rollout.runner import Runner
from arl_trainer.rollout.starts import HeldOut

MOST_DRAWS = 100


@dataclass(frozen=True, slots=True)
class TaskFeed:
    """Every rank calls each method together, and gets the same tasks."""

    sampler: TaskSampler
    held_out: HeldOut
    runner: Runner
    ranks: Ranks

    def training(self, count: int, step: int, *when: int | str) -> list[EpisodeSpec]:
        """A draw, in which further draws replace any test task."""
        tasks: list[EpisodeSpec] = []
        for attempt in range(MOST_DRAWS):
            draw = (*when, attempt) if attempt else when
            tasks += self._without_tests(self.sampler.training_tasks(self.runner.scheduler.pool, count, step, *draw))
            if len(tasks) >= count:
                return tasks[:count]
        raise Halt(f"Nearly every task that step {step} draws is a test task. Give training tasks of its own.")

    def validation(self) -> list[EpisodeSpec]:
        return self.sampler.validation_tasks(self.runner.scheduler.pool, self._without_tests)

    def test(self) -> list[EpisodeSpec]:
        return self.sampler.test_tasks(self.runner.scheduler.pool)

    def _without_tests(self, tasks: list[EpisodeSpec]) -> list[EpisodeSpec]:
        if not self.held_out.digests:
            return tasks
        loops = self.runner.run_across(self.ranks, tasks, None)
        starts = in_order(self.ranks.gather({place: loop.start for place, loop in loops.items()}))
        return [task for task, start in zip(tasks, starts, strict=True) if start not in self.held_out]
