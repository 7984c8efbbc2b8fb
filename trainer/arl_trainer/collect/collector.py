"""Which episodes to play, for training and evaluation. Every rank ends up with all of them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from arl_trainer.algorithms import plugins
from arl_trainer.algorithms.filters import dynamic_filter, farthest_point, variance_filter
from arl_trainer.collect.encoder import embed
from arl_trainer.collect.rewards import with_reward
from arl_trainer.collect.strata import Strategist
from arl_trainer.collect.tasks import evaluation_tasks, rollouts, training_tasks, validation_tasks
from arl_trainer.config.schema import Config
from arl_trainer.core import user_functions
from arl_trainer.core.errors import Halt, UsageError
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.records import Collected, Episode, Group, Turn, episodes_of, turns_of, with_losses
from arl_trainer.core.seeds import derive_seed
from arl_trainer.engines.base import Engine
from arl_trainer.rollout.game import Assignment
from arl_trainer.rollout.player import Player

Item = TypeVar("Item")
Result = TypeVar("Result")

PROBE_TURNS = PROBE_TOKENS = 8
MOST_DRAWS = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Collector:
    config: Config
    ranks: Ranks
    engine: Engine
    player: Player
    model_context: int  # the tokens that the model itself can see

    def batch(self, step: int) -> Collected:
        rollout, algorithm = self.config.rollout, self.config.algorithm
        played: list[Group] = []
        failed: list[Episode] = []

        def play_round(number: int) -> list[Group]:
            groups = self._groups(self.training_tasks(rollout.tasks, step, step, number))
            failed.extend(episode for episode in episodes_of(groups) if episode.failed)
            whole = [kept for kept in map(_without_failures, groups) if kept.episodes]
            played.extend(whole)
            return whole

        if algorithm.filter == "dynamic" and step > algorithm.filter_after:
            kept = dynamic_filter(play_round, lambda group: group.returns, rollout.tasks, algorithm.max_rounds)
        else:
            kept = self._filtered(play_round(0))
        if not turns_of(episodes_of(kept)):
            raise Halt(f"No first prompt of step {step} fits in rollout.max_context. A new run needs a higher one.")
        return Collected(played=played, kept=kept, failed=failed)

    def training_tasks(self, count: int, step: int, *when: int | str) -> list[Assignment]:
        """A draw, in which further draws replace any test task."""
        tasks: list[Assignment] = []
        for attempt in range(MOST_DRAWS):
            again = [attempt] if attempt else []
            tasks += self._untested(training_tasks(self.config, self.player.pool, count, step, *when, *again))
            if len(tasks) >= count:
                return tasks[:count]
        raise Halt(f"Nearly every task that step {step} draws is a test task. Give training tasks of its own.")

    def evaluation(self) -> list[Episode]:
        episodes = self._scored(evaluation_tasks(self.config, self.player.pool))
        for episode in episodes:
            if episode.ending == "context_limit" and not episode.turns:
                self._check_it_cannot_fit(episode)
        return episodes

    def validation(self) -> list[Episode]:
        return self._scored(validation_tasks(self.config, self.player.pool, self._untested))

    def rewarded(self, assignments: Sequence[Assignment]) -> list[Episode]:
        """Training episodes, with their final rewards, and judged if they follow a strategy."""
        config = self.config

        def work(mine: Sequence[Assignment]) -> list[Episode]:
            episodes = self._play(mine, config.rollout.temperature)
            if config.algorithm.kappa and any(one.strategy is not None for one in mine):
                episodes = self._strategist(config.rollout.temperature).judge(episodes, [one.seed for one in mine])
            rewarded = partial(with_reward, config=config, device=self.ranks.device)
            return [self.player.retries.call(partial(rewarded, episode)) for episode in episodes]

        return mostly_whole(self.generate(work, assignments))

    def probe(self, step: int, batch: Collected) -> tuple[Turn, ...]:
        """A few tokens from the engine's present weights, on prompts that it has seen under older ones."""
        rollout, turns = self.config.rollout, turns_of(episodes_of(batch.kept))
        chance = random.Random(derive_seed(self.config.run.seed, step, "probe"))
        policy = self.player.policy(self.engine, rollout.temperature, min(PROBE_TOKENS, rollout.max_tokens))

        def again(mine: Sequence[Turn]) -> list[Turn]:
            replies = policy.complete([turn.prompt for turn in mine], [chance.getrandbits(63) for _ in mine])
            return [
                replace(turn, reply=reply.tokens, logprobs=reply.logprobs, version=reply.version)
                for turn, reply in zip(mine, replies, strict=True)
            ]

        return tuple(self.generate(again, chance.choices(turns, k=max(PROBE_TURNS, len(rollout.urls)))))

    def generate(self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """Share work that uses the engine among the ranks that lead one."""

        def lead_or_follow(mine: Sequence[Item]) -> list[Result]:
            try:
                results = work(mine)
            except UsageError:
                self.engine.finish()  # or the engine's other ranks would wait for more requests
                raise
            self.engine.finish()
            return results

        return self.ranks.map(lead_or_follow, items, every=self.engine.team_size)

    def _scored(self, assignments: list[Assignment]) -> list[Episode]:
        """Every episode that was asked for. One that fails for good is a loss."""
        temperature = self.config.eval.temperature
        if self.config.algorithm.writes_strategies:
            written = self._strategies(assignments, temperature, 1, 1)
            assignments = [_under(one, turns, 0) for one, turns in zip(assignments, written, strict=True)]
        episodes = self.generate(lambda mine: self._play(mine, temperature, scored=True), assignments)
        self.ranks.together(self.engine.drop_cache)  # so that training does not depend on when evaluations ran
        by_the_policy = [one for one in episodes if one.failure and one.failure.may_be_the_policys]
        failed = sum(episode.failed for episode in episodes)
        if failed == len(episodes) or 2 * (failed - len(by_the_policy)) > len(episodes):
            mostly_whole(episodes)
        return with_losses(episodes)

    def _check_it_cannot_fit(self, unplayed: Episode) -> None:
        """Only a task that is too long for the model itself may be lost without a try."""
        rollout = self.config.rollout
        if unplayed.first_prompt_tokens < self.model_context:
            needed = unplayed.first_prompt_tokens + rollout.max_tokens
            fix = f"Pass --rollout.max_context {needed} or more, with as many rollout.cache_tokens."
            if needed > self.model_context:
                fix = f"The model sees {self.model_context}, so lower rollout.max_tokens."
            raise UsageError(
                f"The first prompt of test task {unplayed.task} has {unplayed.first_prompt_tokens} tokens, which "
                f"leaves no room for a reply in rollout.max_context, {rollout.max_context}. {fix}"
            )

    def _untested(self, tasks: list[Assignment]) -> list[Assignment]:
        if not self.player.held_out.digests:
            return tasks
        starts = self.ranks.map(
            lambda mine: [game.start for game in self.player.look_with_retries(mine)], tasks, self.engine.team_size
        )
        return [task for task, start in zip(tasks, starts, strict=True) if start not in self.player.held_out]

    def _groups(self, tasks: Sequence[Assignment]) -> list[Group]:
        config, algorithm, size = self.config, self.config.algorithm, self.config.episodes_per_step // len(tasks)
        strategies: list[list[Turn]] = [[] for _ in tasks]
        if algorithm.writes_strategies:
            candidates = algorithm.candidates if algorithm.filter == "farthest-point" else algorithm.strategies
            strategies = self._strategies(
                rollouts(tasks, 1), config.rollout.temperature, candidates, algorithm.strategies
            )
        followed = tuple(place // config.rollout.group_size for place in range(size))
        assignments = enumerate(rollouts(tasks, size))
        episodes = self.rewarded([_under(one, strategies[n // size], followed[n % size]) for n, one in assignments])
        if algorithm.writes_strategies:
            episodes = mostly_whole(
                [_lost(one) if one.strategy is None and not one.failed else one for one in episodes]
            )
        return [
            Group(tuple(episodes[number * size : (number + 1) * size]), tuple(turns), followed if turns else ())
            for number, turns in enumerate(strategies)
        ]

    def _strategies(self, tasks: Sequence[Assignment], temperature: float, written: int, kept: int) -> list[list[Turn]]:
        def unlike(turns: list[Turn]) -> list[Turn]:
            if len(turns) <= kept:
                return turns
            vectors = embed(self.config.algorithm.encoder, self.ranks.device, [turn.action for turn in turns])
            return [turns[place] for place in farthest_point(vectors, kept)]

        strategist = self._strategist(temperature)
        return self.generate(
            lambda mine: list(map(unlike, strategist.write(self.player.look_with_retries(mine), written))), tasks
        )

    def _strategist(self, temperature: float) -> Strategist:
        assert self.config.rollout.max_context is not None
        policy = self.player.policy(self.engine, temperature, self.config.algorithm.strategy_tokens)
        return Strategist(chat=self.player.chat, policy=policy, max_context=self.config.rollout.max_context)

    def _play(self, assignments: Sequence[Assignment], temperature: float, *, scored: bool = False) -> list[Episode]:
        games = self.player.play_with_retries(self.player.policy(self.engine, temperature), assignments, scored=scored)
        return [game.episode() for game in games]

    def _filtered(self, groups: list[Group]) -> list[Group]:
        config, name = self.config, self.config.algorithm.filter
        if name == "variance":
            places = variance_filter([group.returns for group in groups], config.algorithm.keep_fraction)
            return [groups[place] for place in places]
        if not user_functions.is_user_function(name):
            return groups
        views = ([plugins.view(episode, config) for episode in group.episodes] for group in groups)
        verdicts = self.ranks.agreed(lambda: [bool(user_functions.call(name, group)) for group in views])
        # If it keeps none, the step still needs a batch to measure. That one gives no policy gradient.
        masked = replace(groups[0], episodes=tuple(replace(one, masked=True) for one in groups[0].episodes))
        return [group for group, keeps in zip(groups, verdicts, strict=True) if keeps] or [masked]


def mostly_whole(episodes: list[Episode]) -> list[Episode]:
    failed = [episode for episode in episodes if episode.failed]
    if 2 * len(failed) > len(episodes):
        raise Halt(
            f"The environment failed in {len(failed)} of {len(episodes)} episodes. "
            f"The first, on task {failed[0].task}:\n{failed[0].last_observation}"
        )
    return episodes


def _under(assignment: Assignment, strategies: Sequence[Turn], place: int) -> Assignment:
    return replace(assignment, strategy=strategies[place].action) if strategies else assignment


def _lost(episode: Episode) -> Episode:
    return replace(
        episode,
        ending="failed",
        last_observation="No strategy could be written: its reset failed, or it leaves no room in rollout.max_context.",
    )


def _without_failures(group: Group) -> Group:
    """A strategy goes too if none of its episodes is left."""
    places = [place for place, episode in enumerate(group.episodes) if not episode.failed]
    followed = [group.followed[place] for place in places if group.strategies]
    left = sorted(set(followed))
    return Group(
        tuple(group.episodes[place] for place in places),
        tuple(group.strategies[number] for number in left),
        tuple(map(left.index, followed)),
    )
