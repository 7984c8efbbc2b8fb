"""Episodes for behaviour cloning, in the very prompts that rollouts use."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.core.records import Episode
from arl_trainer.engines.base import Completion
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.game import Assignment, Game
from arl_trainer.rollout.player import Player


class Demonstrator:
    """Where the source gives several replies, it plays a random one and remembers them all."""

    def __init__(self, chat: Chat, config: Config) -> None:
        self.asks_expert = config.sft.source == "expert"
        self.replies: dict[int, list[list[tuple[int, ...]]]] = defaultdict(list)  # by episode, then turn
        self._chat, self._config = chat, config
        self._chances: dict[int, random.Random] = {}
        self._ready: list[Completion] = []

    def ask(self, key: int, game: Game) -> None:
        texts = [game.reply_for(action) for action in self._actions(game)]
        replies = [self._chat.encode_reply(text) for text in texts]
        longest = max(replies, key=len)
        if len(longest) - 1 > self._config.rollout.max_tokens:
            raise UsageError(
                f"The reply {self._chat.decode_reply(longest)[:200]!r} is longer than rollout.max_tokens, so the "
                f"policy could never give it. Pass --rollout.max_tokens {len(longest)} or more."
            )
        self.replies[key].append(replies)
        played = self._chances.setdefault(key, random.Random(game.assignment.seed)).choice(replies)
        self._ready.append(Completion(key=key, tokens=played, logprobs=(0.0,) * len(played), version=0))

    def poll(self) -> list[Completion]:
        ready, self._ready = self._ready, []
        return ready

    def _actions(self, game: Game) -> Sequence[str]:
        if game.seen.expert is not None:
            return [game.seen.expert]
        if not game.seen.actions:
            raise UsageError(
                f"sft.source is format, but {game.assignment.env.name} lists no info['actions']. Pass --sft.steps 0, "
                "or --sft.source expert if it has one."
            )
        return game.seen.actions


def demonstrate(player: Player, assignments: Sequence[Assignment], config: Config) -> list[Episode]:
    """Each of a turn's replies becomes a turn of the result."""
    source, episodes = Demonstrator(player.chat, config), []
    for env in {one.env for one in assignments}:
        if source.asks_expert and not player.pool.traits(env).has_expert:
            raise UsageError(f"{env.name} has no expert() to clone. Pass --sft.steps 0, or add the method.")
    for key, game in enumerate(player.play(source, assignments)):
        turns = tuple(
            replace(turn, reply=reply, logprobs=(0.0,) * len(reply))
            for turn, replies in zip(game.turns, source.replies[key], strict=False)
            for reply in replies
        )
        episodes.append(replace(game.episode(), turns=turns))
    return episodes
