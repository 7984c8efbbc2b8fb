"""The synchronous way to use the scheduler: start a list of episodes, wait for all, and retry those that fail."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from arl_trainer.core.ranks import Ranks
from arl_trainer.core.tokens import TokenIds
from arl_trainer.engines.base import Completion
from arl_trainer.env_pool.calls import EnvSpec
from arl_trainer.rollout.agent_loop import AgentLoop, EpisodeSpec
from arl_trainer.rollout.retries import Retries
from arl_trainer.rollout.scheduler import Policy, Sampling, Scheduler

Item = TypeVar("Item")
Result = TypeVar("Result")


class Runner:
    def __init__(self, scheduler: Scheduler, outage_seconds: float) -> None:
        self.scheduler = scheduler
        self.chat = scheduler.chat
        self.retries = Retries(scheduler.pool, outage_seconds, scheduler.cancelled)

    def num_tasks(self, env: EnvSpec) -> int:
        return self.scheduler.pool.traits(env).num_tasks

    def run(self, specs: Sequence[EpisodeSpec], policy: Policy, *, scored: bool = False) -> list[AgentLoop]:
        """An episode that fails for good is returned as it is. `scored` ones are retried for longer."""
        latest = list(specs)

        def attempt(places: Sequence[int]) -> list[AgentLoop]:
            loops = self.run_once([latest[place] for place in places], policy)
            if isinstance(policy, Sampling):  # a script repeats its replies by itself
                for place, loop in zip(places, loops, strict=True):
                    latest[place] = replace(latest[place], replay=loop.replies_to_replay())
            return loops

        return self.retries.run(attempt, len(specs), scored=scored)

    def run_once(self, specs: Sequence[EpisodeSpec], policy: Policy) -> list[AgentLoop]:
        return self.scheduler.wait(self.scheduler.start_episodes(specs, policy))

    def first_prompts(self, specs: Sequence[EpisodeSpec]) -> list[AgentLoop]:
        """Each episode up to its first prompt."""
        return self.run(specs, None)

    def complete(self, prompts: Sequence[TokenIds], sampling: Sampling, seeds: Sequence[int]) -> list[Completion]:
        """One reply to each prompt, outside any episode."""
        pairs = zip(prompts, seeds, strict=True)
        return self.scheduler.wait([self.scheduler.generate(prompt, sampling, seed) for prompt, seed in pairs])

    def across(
        self, ranks: Ranks, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Share work that uses the engine among the ranks that lead one. Every rank gets all the results."""

        def lead_or_follow(mine: Sequence[Item]) -> list[Result]:
            with self.scheduler.leading():
                return work(mine)

        return ranks.map(lead_or_follow, items, every=self.scheduler.ranks_per_engine)
