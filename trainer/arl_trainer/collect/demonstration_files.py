"""Reads the user's demonstrations, and replays them into the very prompts that rollouts use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from arl_envs.errors import SetupError
from arl_envs.tables import Row, read_table
from arl_trainer.collect.tasks import TaskSampler
from arl_trainer.config.sections import SftConfig
from arl_trainer.core.episodes import Trajectory
from arl_trainer.core.errors import UsageError
from arl_trainer.engines.base import Completion
from arl_trainer.env_pool.calls import Observation
from arl_trainer.rollout.agent_loop import AgentLoop
from arl_trainer.rollout.runner import Runner
from arl_trainer.rollout.starts import HeldOut


@dataclass(frozen=True, slots=True, kw_only=True)
class _Move:
    row: Row
    observation: str
    action: str  # or a whole reply, with its tags
    reasoning: str = ""


class DemonstrationFile:
    """It holds the file's text. An episode becomes tokens only when it is asked for."""

    def __init__(self, config: SftConfig, sampler: TaskSampler, held_out: HeldOut, runner: Runner) -> None:
        self._held_out = held_out
        self._scheduler = runner.scheduler
        # The environment's instructions come from its first task.
        (self._example,) = runner.first_prompts([sampler.training_sources(0)[0].episode(0, 0)])
        self._example.raise_if_failed()
        episodes: dict[str | int, list[_Move]] = {}
        with _as_usage_error():
            for number, row in enumerate(read_table(Path(config.data or "").expanduser())):
                key = row.text("episode") if "episode" in row.cells else number
                episodes.setdefault(key, []).extend(_moves(row))
        self._episodes = list(episodes.values())

    def __len__(self) -> int:
        return len(self._episodes)

    def check(self) -> None:
        for number in range(len(self)):
            self.trajectory(number)

    def trajectory(self, number: int) -> Trajectory:
        moves = self._episodes[number]
        scheduler = self._scheduler
        spec = replace(self._example.spec, max_turns=len(moves))
        loop = AgentLoop(scheduler.chat, scheduler.config, spec, scheduler.pool.traits(spec.env))
        with _as_usage_error():
            for move in moves:
                self._replay(move, loop)
            loop.observe(replace(self._example.seen, text="", terminated=True))
            for move, turn in zip(moves, loop.turns, strict=True):
                if not turn.well_formed:
                    raise move.row.error(f"{move.action!r:.80} is not in the reply format. Give the bare action.")
        return loop.trajectory()

    def _replay(self, move: _Move, loop: AgentLoop) -> None:
        chat = self._scheduler.chat
        loop.observe(self._observation(move))
        reply = chat.encode_reply(_reply(move, loop, chat.opening))
        if loop.start in self._held_out:
            raise move.row.error("it starts as a test task does, and the test must stay unseen. Remove its episode.")
        if loop.ending is not None:
            raise move.row.error("the prompt leaves no room for a reply in rollout.max_context. Raise that.")
        if len(reply) - 1 > self._scheduler.config.max_tokens:
            raise move.row.error(
                f"the reply is too long for the policy. Pass --rollout.max_tokens {len(reply)} or more."
            )
        loop.act(Completion.written(reply))

    def _observation(self, move: _Move) -> Observation:
        return replace(
            self._example.seen,
            text=move.observation,
            state=move.observation,
            actions=tuple(map(str, move.row.items("actions"))),
            task=move.row.text("task", "") or None,
        )


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise UsageError(str(error)) from None


def _moves(row: Row) -> list[_Move]:
    if "messages" in row.cells:
        return _moves_of_chat(row)
    reasoning = row.text("reasoning", "")
    return [_Move(row=row, observation=row.text("observation"), action=row.text("action"), reasoning=reasoning)]


def _moves_of_chat(row: Row) -> list[_Move]:
    messages = row.items("messages")
    if not all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in messages):
        raise row.error('each message must be an object with a "role", and text as its "content".')
    spoken = [message for message in messages if _role(message) != "system"]
    alternates = all(_role(message) == role for message, role in zip(spoken, cycle(("user", "assistant"))))
    if len(spoken) < 2 or not alternates:
        raise row.error("the messages must start with the user's, and alternate with the assistant's.")
    exchanges = zip(spoken[::2], spoken[1::2], strict=False)
    return [_Move(row=row, observation=asked["content"], action=reply["content"]) for asked, reply in exchanges]


def _role(message: dict[str, str]) -> str:
    return str(message.get("role")).lower()


def _reply(move: _Move, loop: AgentLoop, opening: str) -> str:
    is_whole_reply = "</think>" in move.action
    if is_whole_reply:
        return move.action.lstrip().removeprefix("<think>") if "<think>" in opening else move.action
    bare_action = move.action.strip().removeprefix("<action>").removesuffix("</action>")
    reply = loop.reply_for(bare_action)
    if move.reasoning and "</think>" not in reply:
        raise move.row.error("it has reasoning, but this run's replies have none. Drop it, or set rollout.tags.")
    return reply.replace("</think>", f"{move.reasoning}</think>", 1)
