"""Reads the user's demonstrations, and replays them into the very prompts that rollouts use."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from arl_envs.errors import SetupError
from arl_envs.tables import Row, read_table
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.core.records import Episode
from arl_trainer.engines.base import Completion
from arl_trainer.rollout.game import Assignment, Game
from arl_trainer.rollout.player import Player


@dataclass(frozen=True, slots=True, kw_only=True)
class _Move:
    row: Row
    observation: str
    action: str  # or a whole reply, with its tags
    reasoning: str = ""


def read_demonstrations(player: Player, example: Assignment, config: Config) -> list[Episode]:
    """The environment's instructions come from the `example` task."""
    (looked,) = player.look([example])
    if looked.ending == "failed":
        raise UsageError(f"The environment fails on task {example.task}:\n{looked.episode().last_observation}")
    episodes: dict[str | int, list[_Move]] = {}
    try:
        for number, row in enumerate(read_table(Path(config.sft.data or "").expanduser())):
            key = row.text("episode") if "episode" in row.cells else number
            episodes.setdefault(key, []).extend(_moves(row))
        return [_replay(moves, looked, player, config) for moves in episodes.values()]
    except SetupError as error:
        raise UsageError(str(error)) from None


def _moves(row: Row) -> Iterator[_Move]:
    if "messages" not in row.cells:
        yield _Move(
            row=row, observation=row.text("observation"), action=row.text("action"), reasoning=row.text("reasoning", "")
        )
        return
    messages = row.items("messages")
    if not all(isinstance(one, dict) and isinstance(one.get("content"), str) for one in messages):
        raise row.error('each message must be an object with a "role", and text as its "content".')
    chat = [(role, one["content"]) for one in messages if (role := str(one.get("role")).lower()) != "system"]
    if len(chat) < 2 or any(role != ("user", "assistant")[place % 2] for place, (role, _) in enumerate(chat)):
        raise row.error("the messages must start with the user's, and alternate with the assistant's.")
    for (_, observation), (_, reply) in zip(chat[::2], chat[1::2], strict=False):
        yield _Move(row=row, observation=observation, action=reply)


def _replay(moves: list[_Move], looked: Game, player: Player, config: Config) -> Episode:
    assignment = replace(looked.assignment, max_turns=len(moves))
    game = Game(player.chat, config, assignment, player.pool.traits(assignment.env))
    for move in moves:
        actions, task = tuple(map(str, move.row.items("actions"))), move.row.text("task", "") or None
        game.observe(replace(looked.seen, text=move.observation, state=move.observation, actions=actions, task=task))
        reply = player.chat.encode_reply(_reply(move, game, player.chat.opening))
        if game.start in player.held_out:
            raise move.row.error("it starts as a test task does, and the test must stay unseen. Remove its episode.")
        if game.ending is not None:
            raise move.row.error("the prompt leaves no room for a reply in rollout.max_context. Raise that.")
        if len(reply) - 1 > config.rollout.max_tokens:
            raise move.row.error(
                f"the reply is too long for the policy. Pass --rollout.max_tokens {len(reply)} or more."
            )
        game.act(Completion(key=0, tokens=reply, logprobs=(0.0,) * len(reply), version=0))
    game.observe(replace(looked.seen, text="", terminated=True))
    for move, turn in zip(moves, game.turns, strict=True):
        if not turn.well_formed:
            raise move.row.error(f"{move.action!r:.80} is not in the reply format. Give the bare action.")
    return game.episode()


def _reply(move: _Move, game: Game, opening: str) -> str:
    if "</think>" in move.action:  # a whole reply
        return move.action.lstrip().removeprefix("<think>") if "<think>" in opening else move.action
    reply = game.reply_for(move.action.strip().removeprefix("<action>").removesuffix("</action>"))
    if move.reasoning and "</think>" not in reply:
        raise move.row.error("it has reasoning, but this run's replies have none. Drop it, or set rollout.tags.")
    return reply.replace("</think>", f"{move.reasoning}</think>", 1)
