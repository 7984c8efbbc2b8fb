"""Tool calls in a model's own format: how they are written, read back and answered.

The format is learned by having the chat template write a sample call. Transformers' `parse_response` cannot serve: it
needs a response template, which a tokenizer need not have, and it neither writes a call nor says what is wrong in one.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from arl_envs.sandbox import shorten
from arl_trainer.core.episodes import Turn
from arl_trainer.core.errors import UsageError
from arl_trainer.core.tokens import TokenIds
from arl_trainer.env_pool.schemas import checked_call
from arl_trainer.rollout.chat import Chat, Message, first_messages
from arl_trainer.rollout.replies import write_reply

_SAMPLE = {"name": "arl_sample_tool", "arguments": {"arl_sample_key": 1}}
_RESULT = "ARLRESULTMARK"
_FAULT_LENGTH = 300
_FIX = "Choose a model whose template writes tool calls as JSON, such as Qwen2.5, Qwen3 or Llama 3.1."


class Reading(NamedTuple):
    action: str  # a call as JSON, or plain text
    fault: str | None = None  # what the model is told, if the reply is not well formed


def is_call(turn: Turn) -> bool:
    return turn.well_formed and turn.action.startswith("{")


def tool_chat(chat: Chat, tools: Sequence[dict[str, Any]]) -> "ToolChat":
    return _tool_chat(chat, json.dumps(tools))


@lru_cache(maxsize=16)
def _tool_chat(chat: Chat, tools: str) -> "ToolChat":
    return ToolChat(chat, json.loads(tools))


class ToolChat:
    """A chat whose prompts list an environment's tools."""

    def __init__(self, chat: Chat, tools: list[dict[str, Any]]) -> None:
        self._chat = chat
        self._tools = tools
        self._opener, self._key, self._closer = self._learn_format()
        chat.allow_in_replies(self._opener + self._closer)

    def start(self, system: str, first: str, exchanges: Sequence[tuple[Turn, str]]) -> TokenIds:
        """A prompt that quotes some turns, each with what it was answered."""
        messages = first_messages(system, first)
        for turn, answer in exchanges:
            if is_call(turn):
                messages += _called(json.loads(turn.action), answer)
            else:
                messages += [{"role": "assistant", "content": turn.action}, {"role": "user", "content": answer}]
        return self._chat.encode(self._chat.render(messages, generate=True, tools=self._tools))

    def continuation(self, turn: Turn, answer: str) -> TokenIds:
        """What follows a turn's reply in a growing chat, up to the next one."""
        if not is_call(turn):
            return self._chat.continuation(turn.tokens.reply, answer)
        _, _, after = self._around_sample(answer)
        return self._chat.encode_after(turn.tokens.reply, after.removeprefix(self._closer))

    def write(self, action: str) -> str:
        """The reply that plays an action. An expert's call must be one that the model would be allowed."""
        if action.lstrip().startswith("{"):
            try:
                call = checked_call(json.loads(action), self._tools)
            except ValueError as error:
                raise UsageError(f"The action {shorten(action, _FAULT_LENGTH)!r} is no valid call: {error}") from None
            action = self._spelled(call["name"], call["arguments"])
        return write_reply(self._chat.opening, action, tags=False)

    def read(self, reply: str) -> Reading:
        text = (self._chat.opening + reply).strip()
        if text.startswith("<think>"):
            if "</think>" not in text:
                return Reading("", "Error: the reasoning did not end. Close it with </think>, then act.")
            text = text.partition("</think>")[2].strip()
        if not self._opener:  # Llama may put <|python_tag|> before a call
            text = self._chat.without_leading_marker(text)
        if not text:
            return Reading("", "Error: the reply is empty.")
        if not text.startswith("{") and not self._mentions_call(text):
            return Reading(text)
        try:
            return Reading(json.dumps(self._call_in(text), ensure_ascii=False))
        except ValueError as error:
            return Reading(text, f"Error: {shorten(str(error), _FAULT_LENGTH)}")

    def _mentions_call(self, text: str) -> bool:
        return bool(self._opener) and self._opener.split()[0] in text

    def _call_in(self, text: str) -> dict[str, Any]:
        form = f"Write a call as: {self._spelled('NAME', {})}"
        opened = re.search(_loosely(self._opener), text)
        if opened is None:
            raise ValueError(f"the tool call is not marked as one. {form}")
        try:
            call, end = json.JSONDecoder().raw_decode(text[opened.end() :])
            json.dumps(call, allow_nan=False, ensure_ascii=False).encode()  # Python also reads NaN and lone surrogates
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the tool call is not valid JSON ({error}).") from None
        rest = text[opened.end() + end :]
        if self._mentions_call(rest) or rest.lstrip(";, \n").startswith("{"):
            raise ValueError("make one tool call in a reply, and wait for its result.")
        if not re.fullmatch(_loosely(self._closer), rest):
            raise ValueError(f"the reply must end with the tool call. {form}")
        return checked_call(call, self._tools, self._key)

    def _spelled(self, name: str, arguments: dict[str, Any]) -> str:
        return self._opener + json.dumps({"name": name, self._key: arguments}, ensure_ascii=False) + self._closer

    def _learn_format(self) -> tuple[str, str, str]:
        """The text before a call's JSON, the key of its arguments, and the text after."""
        asked = self._chat.render(first_messages("system", "user"), generate=True, tools=self._tools)
        if asked == self._chat.render(first_messages("system", "user"), generate=True):
            raise UsageError(f"The environment has tools, but the model's chat template takes none. {_FIX}")
        before, call, after = self._around_sample(_RESULT)
        keys = [key for key, value in call.items() if value == _SAMPLE["arguments"]]
        header = asked.removesuffix(self._chat.opening)
        before_result, result, _ = after.partition(_RESULT)
        closer, end_of_turn, _ = before_result.partition(self._chat.end_text)
        if not (keys and before.startswith(header) and end_of_turn and result):
            raise UsageError(f"The environment has tools, but the model's tool calls cannot be read. {_FIX}")
        _, _, opener = before.removeprefix(header).rpartition("</think>")
        return opener.lstrip(), keys[0], closer

    def _around_sample(self, result: str) -> tuple[str, dict[str, Any], str]:
        """A chat with the sample call and this result, cut at the call's JSON, which is empty if there is none."""
        messages = first_messages("system", "user") + _called(_SAMPLE, result)
        text = self._chat.render(messages, generate=True, tools=self._tools)
        found = re.search(rf'\{{\s*"name":\s*"{_SAMPLE["name"]}"', text)
        if found is None:
            return text, {}, ""
        try:
            call, end = json.JSONDecoder().raw_decode(text, found.start())
        except ValueError:
            return text, {}, ""
        return text[: found.start()], call, text[end:]


def _called(call: dict[str, Any], result: str) -> list[Message]:
    label = "call00000"  # Mistral's templates demand nine letters or digits
    return [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": label, "function": call}]},
        {"role": "tool", "name": call["name"], "tool_call_id": label, "content": result},
    ]


def _loosely(marks: str) -> str:
    """A pattern for these marks, with any white space around them."""
    return r"\s*".join(["", *map(re.escape, marks.split()), ""]) if marks.strip() else r"\s*"
