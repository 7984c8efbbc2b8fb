"""The reply formats: what the model is told, and how its action is read back.

A chat template may begin the reply itself, as Qwen3's does with <think>. That text is the `opening`.
"""

import re
from typing import NamedTuple

_TAGS = ("<think>", "</think>", "<action>", "</action>")
_TAGGED = re.compile(r"\s*<think>.*</think>\s*<action>.*</action>\s*", re.DOTALL)


class Parsed(NamedTuple):
    action: str
    well_formed: bool


def format_rule(opening: str, *, tags: bool) -> str:
    if tags and "</think>" in opening:
        return "Give one action inside <action></action>."
    if tags:
        return "First reason inside <think></think>, then give one action inside <action></action>."
    return "Reply with the action alone."


def parse_reply(opening: str, reply: str, *, tags: bool) -> Parsed:
    """A malformed reply still has its first action tag played."""
    text = opening + reply
    if tags:
        _, _, after_tag = text.partition("<action>")
        action, closed, _ = after_tag.partition("</action>")
        well_formed = all(text.count(tag) == 1 for tag in _TAGS) and _TAGGED.fullmatch(text) is not None
        action = action.strip() if closed else ""
    else:
        if text.lstrip().startswith("<think>"):
            _, _, text = text.partition("</think>")
        action = text.strip()
        well_formed = True
    return Parsed(action, well_formed and bool(action))


def write_reply(opening: str, action: str, *, tags: bool) -> str:
    """The shortest well-formed reply that plays an action, for SFT."""
    if "</think>" in opening:
        thinking = ""
    elif "<think>" in opening:
        thinking = "</think>"
    else:
        thinking = "<think></think>" if tags else ""
    return thinking + (f"<action>{action}</action>" if tags else action)
