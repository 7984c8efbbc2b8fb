"""Plays many episodes at once. An episode's next turn is queued as soon as its environment answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from arl_trainer.config.schema import Config
from arl_trainer.core.seeds import derive_seed
from arl_trainer.engines.base import Completion, Engine, Request
from arl_trainer.env_pool.calls import Failure, Observation, Reset, Step
from arl_trainer.env_pool.pool import EnvPool
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.game import Assignment, Game
from arl_trainer.rollout.retries import Retries
from arl_trainer.rollout.starts import HeldOut


class Mover(Protocol):
    """Whoever replies: the policy, an expert or a person."""

    @property
    def asks_expert(self) -> bool: ...

    def ask(self, key: int, game: Game) -> None: ...

    def poll(self) -> list[Completion]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    engine: Engine
    temperature: float
    max_tokens: int
    stop: frozenset[int]
    asks_expert = False

    def ask(self, key: int, game: Game) -> None:
        self.engine.submit(self.request(key, game.prompt, derive_seed(game.assignment.seed, len(game.turns))))

    def poll(self) -> list[Completion]:
        return self.engine.poll()

    def complete(self, prompts: Sequence[tuple[int, ...]], seeds: Sequence[int]) -> list[Completion]:
        """One reply to each prompt, outside any episode."""
        for key, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            self.engine.submit(self.request(key, prompt, seed))
        done: list[Completion] = []
        while len(done) < len(prompts):
            done += self.engine.poll()
        return sorted(done, key=lambda completion: completion.key)

    def request(self, key: int, prompt: tuple[int, ...], seed: int) -> Request:
        return Request(
            key=key, prompt=prompt, seed=seed, temperature=self.temperature, max_tokens=self.max_tokens, stop=self.stop
        )


class Player:
    def __init__(self, config: Config, chat: Chat, pool: EnvPool) -> None:
        self.chat, self.pool, self._config = chat, pool, config
        self.retries = Retries(pool, config.run.outage_seconds)
        self.held_out = HeldOut()

    def policy(self, engine: Engine, temperature: float, max_tokens: int | None = None) -> Policy:
        limit = max_tokens or self._config.rollout.max_tokens
        return Policy(engine=engine, temperature=temperature, max_tokens=limit, stop=self.chat.stop_ids)

    def look(self, assignments: Sequence[Assignment]) -> list[Game]:
        """Each episode up to its first prompt."""
        games = self._begin(assignments, ask_expert=False)
        unseen = len(games)
        while unseen:
            for key, answer in self.pool.answers(block=True):
                games[key].observe(answer)
                self.pool.end(key)
                unseen -= 1
        return games

    def play(self, mover: Mover, assignments: Sequence[Assignment]) -> list[Game]:
        games = self._begin(assignments, ask_expert=mover.asks_expert)
        live, thinking = len(games), 0
        refused: list[tuple[int, Observation | Failure]] = []
        while live:
            if self.retries.abandoned:
                raise InterruptedError
            answers, refused = refused + self.pool.answers(block=not (thinking or refused)), []
            replies = []
            for key, answer in answers:
                games[key].observe(answer)
                if games[key].ending is not None:
                    self.pool.end(key)
                    live -= 1
                elif replayed := games[key].replayed(key):
                    replies.append(replayed)
                else:
                    mover.ask(key, games[key])
                    thinking += 1
            sampled = mover.poll() if thinking else []
            thinking -= len(sampled)
            for reply in replies + sampled:
                action = games[reply.key].act(reply)
                if refusal := games[reply.key].refusal:
                    refused.append((reply.key, refusal))
                else:
                    self.pool.step(Step(key=reply.key, action=action, ask_expert=mover.asks_expert))
        return games

    def play_with_retries(self, mover: Mover, assignments: Sequence[Assignment], *, scored: bool) -> list[Game]:
        latest = list(assignments)

        def play(places: Sequence[int]) -> list[Game]:
            games = self.play(mover, [latest[place] for place in places])
            for place, game in zip(places, games, strict=True):
                latest[place] = replace(latest[place], replay=game.replies_of_a_failure())
            return games

        return self.retries.run(play, range(len(latest)), scored=scored)

    def look_with_retries(self, assignments: Sequence[Assignment]) -> list[Game]:
        return self.retries.run(self.look, assignments)

    def _begin(self, assignments: Sequence[Assignment], *, ask_expert: bool) -> list[Game]:
        games = [Game(self.chat, self._config, one, self.pool.traits(one.env)) for one in assignments]
        self.pool.begin(
            [
                (one.env, Reset(key=key, task=one.task, rollout_seed=one.seed % 2**31, ask_expert=ask_expert))
                for key, one in enumerate(assignments)
            ]
        )
        return games
