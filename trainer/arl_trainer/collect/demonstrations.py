"""Scripted episodes for SFT, in the very prompts that rollouts use."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from arl_trainer.core.episodes import Trajectory, Turn
from arl_trainer.core.errors import UsageError
from arl_trainer.rollout.agent_loop import AgentLoop, EpisodeSpec
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.runner import Runner

Reply = tuple[int, ...]


class Demonstrator:
    """Plays the expert's action. Without an expert it plays a random listed one, and remembers them all."""

    def __init__(self, chat: Chat, max_tokens: int, *, asks_expert: bool) -> None:
        self.asks_expert = asks_expert
        self.choices: dict[AgentLoop, list[list[Reply]]] = defaultdict(list)  # for each turn
        self._chat = chat
        self._max_tokens = max_tokens
        self._chances: dict[AgentLoop, random.Random] = {}

    def reply(self, loop: AgentLoop) -> Reply:
        replies = [self._chat.encode_reply(loop.reply_for(action)) for action in _actions(loop)]
        longest = max(replies, key=len)
        if len(longest) - 1 > self._max_tokens:
            raise UsageError(
                f"The reply {self._chat.decode_reply(longest)[:200]!r} is longer than rollout.max_tokens, so the "
                f"policy could never give it. Pass --rollout.max_tokens {len(longest)} or more."
            )
        self.choices[loop].append(replies)
        chance = self._chances.setdefault(loop, random.Random(loop.spec.seed))
        return chance.choice(replies)


def demonstrate(runner: Runner, specs: Sequence[EpisodeSpec], *, by_expert: bool) -> list[Trajectory]:
    """Each of a turn's possible replies becomes a turn of the result."""
    for env in {spec.env for spec in specs}:
        if by_expert and not runner.scheduler.pool.traits(env).has_expert:
            raise UsageError(f"{env.name} has no expert() to clone. Pass --sft.steps 0, or add the method.")
    demonstrator = Demonstrator(runner.chat, runner.scheduler.config.max_tokens, asks_expert=by_expert)
    trajectories = []
    for loop in runner.run(specs, demonstrator):
        turns: list[Turn] = []
        for turn, replies in zip(loop.turns, demonstrator.choices[loop], strict=False):  # a last step may have failed
            turns += [turn] if len(replies) == 1 else [_with_reply(turn, reply) for reply in replies]
        trajectories.append(replace(loop.trajectory(), turns=tuple(turns)))
    return trajectories


def _actions(loop: AgentLoop) -> Sequence[str]:
    if loop.seen.expert is not None:
        return [loop.seen.expert]
    if not loop.seen.actions:
        raise UsageError(
            f"sft.source is format, but {loop.spec.env.name} lists no info['actions']. Pass --sft.steps 0, "
            "or --sft.source expert if it has one."
        )
    return loop.seen.actions


def _with_reply(turn: Turn, reply: Reply) -> Turn:
    tokens = turn.tokens.tree.add_reply(turn.tokens.prompt_node, reply, [0.0] * len(reply), 0)
    return replace(turn, tokens=tokens)
