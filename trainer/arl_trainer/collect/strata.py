"""StraTA's two requests outside an episode: for a strategy before it, and for a judgment after it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from arl_trainer.collect.transcripts import fitted
from arl_trainer.core.records import Episode, Turn
from arl_trainer.core.seeds import derive_seed
from arl_trainer.engines.base import Completion
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.game import Game
from arl_trainer.rollout.player import Policy
from arl_trainer.rollout.replies import parse_reply

ASK_STRATEGY = "Do not act yet. Write a short strategy for the whole task, which you will then follow."
ASK_JUDGMENT = (
    "Which actions neither followed the strategy nor advanced the task? "
    "Reply with a list of their numbers, such as [2, 5], or with [] if there are none."
)
_LIST = re.compile(r"\[\s*((?:[0-9]{1,9}\s*,\s*)*[0-9]{1,9})?\s*\]")


@dataclass(frozen=True, slots=True, kw_only=True)
class Strategist:
    chat: Chat
    policy: Policy
    max_context: int

    def write(self, games: Sequence[Game], count: int) -> list[list[Turn]]:
        """`count` strategies for each game, or none if it has ended or has no room. The text is a turn's action."""
        asked = {game: strategy_prompt(self.chat, game) for game in games if game.ending is None}
        live = {game: one for game, one in asked.items() if len(one) + self.policy.max_tokens <= self.max_context}
        prompts = [prompt for prompt in live.values() for _ in range(count)]
        seeds = [derive_seed(game.assignment.seed, "strategy", number) for game in live for number in range(count)]
        replies = zip(prompts, self.policy.complete(prompts, seeds), strict=True)
        return [[self._turn(game, *next(replies)) for _ in range(count * (game in live))] for game in games]

    def judge(self, episodes: Sequence[Episode], seeds: Sequence[int]) -> list[Episode]:
        """Flag the turns that the policy lists. A judgment that does not fit or does not parse flags nothing."""
        prompts = {
            number: prompt
            for number, episode in enumerate(episodes)
            if episode.turns and not episode.failed and (prompt := self._judgment_prompt(episode))
        }
        replies = self.policy.complete(list(prompts.values()), [derive_seed(seeds[one], "judge") for one in prompts])
        judged = list(episodes)
        for number, reply in zip(prompts, replies, strict=True):
            turns = episodes[number].turns
            if (listed := parse_judgment(self._said(reply), len(turns))) is not None:
                turns = tuple(replace(turn, flagged=place in listed) for place, turn in enumerate(turns, 1))
                judged[number] = replace(episodes[number], turns=turns, judged=True)
        return judged

    def _judgment_prompt(self, episode: Episode) -> tuple[int, ...] | None:
        return fitted(
            episode,
            lambda text: self.chat.start(
                "Review this episode.", f"Strategy: {episode.strategy}\n{text}\n\n{ASK_JUDGMENT}"
            ),
            self.max_context - self.policy.max_tokens,
        )

    def _said(self, reply: Completion) -> str:
        return parse_reply(self.chat.opening, self.chat.decode_reply(reply.tokens), tags=False).action

    def _turn(self, game: Game, prompt: tuple[int, ...], reply: Completion) -> Turn:
        strategy, cut_off = self._said(reply), reply.tokens[-1] not in self.chat.stop_ids
        return Turn(
            prompt=prompt,
            reply=reply.tokens,
            logprobs=reply.logprobs,
            version=reply.version,
            observation=game.seen.text,
            state=game.seen.state,
            text=self.chat.decode_reply(reply.tokens),
            action=strategy,
            reward=0.0,
            well_formed=bool(strategy),
            valid=bool(strategy) and not cut_off,
            cut_off=cut_off,
        )


def strategy_prompt(chat: Chat, game: Game) -> tuple[int, ...]:
    task = f"Task: {game.seen.task}\n\n" if game.seen.task not in (None, "", game.seen.text) else ""
    return chat.start(game.seen.instructions, f"{task}{game.seen.text}\n\n{ASK_STRATEGY}")


def parse_judgment(text: str, turns: int) -> set[int] | None:
    """The numbers in the reply's last list, if each is a turn's."""
    lists = _LIST.findall(text)
    listed = {int(number) for number in lists[-1].split(",") if number} if lists else {0}
    return listed if all(1 <= number <= turns for number in listed) else None
