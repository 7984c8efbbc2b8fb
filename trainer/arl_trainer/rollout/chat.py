"""Turns messages into token ids with the model's chat template. Sampled ids are never encoded again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jinja2

from arl_trainer.core.errors import UsageError

_REPLY = "ARLREPLYMARK"

Message = dict[str, Any]


class Chat:
    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any], extra_stop_ids: Iterable[int] = ()) -> None:
        self._tokenizer, self._template_kwargs = tokenizer, dict(template_kwargs)
        added = tokenizer.added_tokens_decoder
        markers = [re.escape(token.content) for token in added.values() if token.special and len(token.content) > 1]
        self._markers = re.compile("|".join(markers) or "(?!)")
        self._reply_marks: set[str] = set()
        self.start = lru_cache(maxsize=1024)(self._start)  # a group's episodes often see the same text

        asked, ready = (self._render("system", "user", generate=generate) for generate in (False, True))
        header = ready.removeprefix(asked)
        self.opening = header[header.index("<think>") :] if "<think>" in header else ""

        after_reply = self._after_reply("user").lstrip()
        ends = [
            (len(token.content), number) for number, token in added.items() if after_reply.startswith(token.content)
        ]
        self.end_of_turn: int = max(ends)[1] if ends else tokenizer.eos_token_id
        if self.end_of_turn is None:
            raise UsageError(
                "The chat template ends a reply with no special token, and the tokenizer has no eos_token."
            )
        self.end_text: str = tokenizer.convert_ids_to_tokens(self.end_of_turn)
        self.stop_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *extra_stop_ids} - {None})

    def extend(self, prompt: tuple[int, ...], reply: tuple[int, ...], user: str) -> tuple[int, ...]:
        """The next prompt of a growing chat.

        Only the new message goes through the template, since templates rewrite history: Qwen3's drops reasoning.
        """
        return self.append(prompt, reply, self._after_reply(user))

    def append(self, prompt: tuple[int, ...], reply: tuple[int, ...], text: str) -> tuple[int, ...]:
        """`text` is what the template writes after a reply, from its end-of-turn token on."""
        if reply[-1] == self.end_of_turn and text.lstrip().startswith(self.end_text):
            text = text.lstrip().removeprefix(self.end_text)
        return prompt + reply + self.encode(text)

    def allow_in_replies(self, text: str) -> None:
        """Let `encode_reply` write the special tokens in this text, such as those that mark a tool call."""
        self._reply_marks.update(self._markers.findall(text))

    def without_leading_marker(self, text: str) -> str:
        return text[marker.end() :].lstrip() if (marker := self._markers.match(text)) else text

    def encode_reply(self, text: str) -> tuple[int, ...]:
        text = self._markers.sub(lambda mark: mark[0] if mark[0] in self._reply_marks else self._defuse(mark[0]), text)
        return (*self.encode(text), self.end_of_turn)

    def decode_reply(self, reply: tuple[int, ...]) -> str:
        """Ids that the head has and the tokenizer lacks decode to nothing."""
        spoken = reply[:-1] if reply[-1] in self.stop_ids else reply
        return self.decode(spoken)

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def render(self, messages: list[Message], *, generate: bool, tools: list[dict[str, Any]] | None = None) -> str:
        settings = {"tokenize": False, "add_generation_prompt": generate, "tools": self._defuse(tools)}
        try:
            return str(self._tokenizer.apply_chat_template(self._defuse(messages), **settings | self._template_kwargs))
        except (jinja2.TemplateError, TypeError) as error:
            kind = "a chat with tools" if tools else "a system, user and assistant chat"
            raise UsageError(f"The model's chat template refuses {kind}: {error}") from None

    def _start(self, system: str, user: str) -> tuple[int, ...]:
        return self.encode(self._render(system, user, generate=True))

    def _after_reply(self, user: str) -> str:
        return self._render("system", "user", _REPLY, user, generate=True).partition(_REPLY)[2]

    def _render(self, *contents: str, generate: bool) -> str:
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
        return self.render(messages[not contents[0] :], generate=generate)  # an empty system prompt is left out

    def _defuse(self, value: Any) -> Any:
        """Break each special token's spelling with a zero-width space, so that text cannot forge a message."""
        if isinstance(value, str):
            return self._markers.sub(lambda marker: f"{marker[0][0]}\u200b{marker[0][1:]}", value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return list(map(self._defuse, value)) if isinstance(value, list) else value
