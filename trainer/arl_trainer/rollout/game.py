"""One episode in progress: builds each prompt, reads each reply, and keeps the turns."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from arl_trainer.config.schema import Config
from arl_trainer.core.records import Ending, Episode, Turn
from arl_trainer.core.redaction import scrubbed
from arl_trainer.engines.base import Completion
from arl_trainer.env_pool.calls import EnvSpec, Failure, Observation, Traits
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.prompts import user_message
from arl_trainer.rollout.replies import format_rule, parse_reply, write_reply
from arl_trainer.rollout.starts import Start, start_of
from arl_trainer.rollout.tools import ToolChat, is_call, tool_chat


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    """An episode to play."""

    env: EnvSpec
    max_turns: int
    task: int  # the environment's seed
    seed: int  # for sampling, and for chance within the episode
    strategy: str | None = None  # carried in every prompt
    label: str | None = None  # of its environment, in a mix
    replay: tuple[Turn, ...] = ()  # of a try that failed. A retry gives the same replies, and no second chance


class Game:
    """Calls alternate: `observe` what the environment said, then `act` on the policy's reply."""

    seen: Observation
    prompt: tuple[int, ...] = ()

    def __init__(self, chat: Chat, config: Config, assignment: Assignment, traits: Traits) -> None:
        self.assignment, self.turns = assignment, list[Turn]()
        self.ending: Ending | None = None
        self._chat, self._config, self._traits = chat, config.rollout, traits
        self.refusal: Observation | None = None  # answers a malformed call, which the environment never sees
        self._tools = tool_chat(chat, traits.tools) if traits.tools else None
        self._told: list[str] = []  # with tools, the message before each turn
        self._by_observation = config.algorithm.state_key == "observation"
        self._acted: Turn | None = None
        self.failure: Failure | None = None
        self.start: Start | None = None
        self._task: str | None = None
        self._task_type: str | None = None

    def observe(self, seen: Observation | Failure) -> None:
        if isinstance(seen, Failure):
            self.ending, self.failure = (
                "failed",
                replace(seen, message=scrubbed(seen.message), in_step=self._acted is not None),
            )
            return
        self.start = self.start or start_of(seen)
        if self._acted is not None:
            self.turns.append(replace(self._acted, reward=seen.reward, valid=self._acted.well_formed and seen.valid))
        self.seen, self._task_type = seen, seen.task_type or self._task_type
        self._task = self._task if seen.task is None else seen.task
        if seen.terminated or seen.truncated:
            self.ending = "terminated" if seen.terminated else "truncated"
        elif len(self.turns) == self.assignment.max_turns:
            self.ending = "turn_limit"
        else:
            self._prepare_prompt()

    def act(self, completion: Completion) -> str:
        """Return the action for the environment. If `refusal` is then set, observe that in its place."""
        stop = self._stop_length(completion.tokens)
        reply = completion.tokens[:stop]
        text = self._chat.decode_reply(reply)
        action, well_formed = self._read(text)
        self._acted = Turn(
            prompt=self.prompt,
            reply=reply,
            logprobs=completion.logprobs[:stop],
            version=completion.version,
            observation=self.seen.text,
            state=self.seen.text if self._by_observation else self.seen.state,
            text=text,
            action=action,
            reward=0.0,
            well_formed=well_formed,
            valid=False,
            cut_off=stop is None and reply[-1] not in self._chat.stop_ids,
        )
        return self._acted.action

    def replies_of_a_failure(self) -> tuple[Turn, ...]:
        """With the one whose step failed."""
        return (*self.turns, self._acted) if self.failure and self._acted else self.assignment.replay

    def replayed(self, key: int) -> Completion | None:
        """The reply that an earlier try gave to this very prompt."""
        for turn in self.assignment.replay[len(self.turns) :][:1]:
            if turn.prompt == self.prompt:
                return Completion(key=key, tokens=turn.reply, logprobs=turn.logprobs, version=turn.version)
        return None

    def reply_for(self, action: str) -> str:
        """The shortest well-formed reply that plays an action."""
        if self._tools:
            return self._tools.write(action)
        return write_reply(self._chat.opening, action, tags=self._config.tags)

    def episode(self) -> Episode:
        assert self.ending is not None
        last = None if self.ending == "failed" else self.seen
        return Episode(
            task=self.assignment.task,
            turns=tuple(self.turns),
            success=last.success if last is not None and last.tells_success else None,
            ending=self.ending,
            last_observation=self.seen.text if self.failure is None else self.failure.message,
            failure=self.failure,
            first_prompt_tokens=len(self.turns[0].prompt if self.turns else self.prompt),
            goal=self._task or "",
            env=self.assignment.label,
            strategy=self.assignment.strategy,
            task_type=self._task_type,
            score=None if last is None else last.score,
            masked=last is not None and last.masked,
        )

    def _read(self, text: str) -> tuple[str, bool]:
        if self._tools is None:
            action, well_formed = parse_reply(self._chat.opening, text, tags=self._config.tags)
        else:
            action, fault = self._tools.read(text)
            self.refusal = None if fault is None else replace(self.seen, text=fault, reward=0.0, valid=False)
            well_formed = fault is None
        keeps_case = not self._config.lowercase or (self._tools is not None and action.startswith("{"))
        return action if keeps_case else action.lower(), well_formed

    def _stop_length(self, reply: tuple[int, ...]) -> int | None:
        """The fewest sampled ids that hold the environment's stop pattern, if the reply goes on past it."""
        pattern = self._traits.stop_pattern
        if pattern is None:
            return None
        length = bisect_left(
            range(len(reply) + 1), True, 1, key=lambda n: bool(re.search(pattern, self._chat.decode_reply(reply[:n])))
        )
        ends_there = length == len(reply) - 1 and reply[-1] in self._chat.stop_ids
        return None if length > len(reply) or ends_there else length

    def _prepare_prompt(self) -> None:
        """A window sheds its oldest turns to leave room for a full reply. If there is still none, the episode ends."""
        settings = self._config
        assert settings.max_context is not None
        room = settings.max_context - settings.max_tokens
        for prompt in self._tool_prompts(self._tools) if self._tools else self._prompts():
            self.prompt = prompt
            if len(prompt) <= room:
                return
        self.ending = "context_limit"

    def _prompts(self) -> Iterator[tuple[int, ...]]:
        """The turn's possible prompts, from the fullest down."""
        if self._config.context == "history" and self.turns:
            yield self._chat.extend(self.prompt, self.turns[-1].reply, self._later_message())
            return
        for quoted in range(min(self._config.window, len(self.turns)), -1, -1):
            yield self._chat.start(self._system(), self._message(quoted, self._task_for(quoted)))

    def _tool_prompts(self, tools: ToolChat) -> Iterator[tuple[int, ...]]:
        """A window keeps the first message, and at least the last call, without which its result means nothing."""
        if not self.turns:
            self._told.append(self._message(0, self._task_for(0)))
            yield tools.start(self._system(), self._told[0], ())
            return
        self._told.append(self.seen.text if self.refusal or is_call(self.turns[-1]) else self._later_message())
        if self._config.context == "history":
            yield tools.extend(self.turns[-1], self._told[-1])
            return
        exchanges = list(zip(self.turns, self._told[1:], strict=True))
        for quoted in range(min(max(1, self._config.window), len(exchanges)), 0, -1):
            yield tools.start(self._system(), self._told[0], exchanges[-quoted:])

    def _system(self) -> str:
        system = self._config.system
        if system is None:
            own_format = self._tools or (self._traits.stop_pattern and not self._config.tags)  # as with code blocks
            rule = "" if own_format else format_rule(self._chat.opening, tags=self._config.tags)
            system = f"{self.seen.instructions} {rule}".strip()
        if self.assignment.strategy:
            system = f"{system}\n\nFollow this strategy: {self.assignment.strategy}".strip()
        return system

    def _later_message(self) -> str:
        return self._message(0, (self._task or "") if self._config.template else "")

    def _task_for(self, quoted: int) -> str:
        """Where the environment names no task, its first observation may be the only place that states it."""
        if self._task is not None or not self._config.keep_task:
            return self._task or ""
        is_in_the_window = quoted == len(self.turns)
        return "" if is_in_the_window else self.turns[0].observation

    def _message(self, quoted: int, task: str) -> str:
        return user_message(
            self._config.template,
            task=task,
            observation=self.seen.text,
            actions=self.seen.actions if self._config.show_actions else (),
            earlier=self.turns,
            quoted=quoted,
        )
