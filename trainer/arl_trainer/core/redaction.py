"""Finds the keys and passwords in settings, and keeps them out of all that people read. It imports no torch."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

HIDDEN = "(hidden)"
SHORTEST = 6  # characters. A shorter secret is hidden in settings, but not looked for in other text
SHORTEST_IN_VARIABLE = 12
_FREE_TABLES = ("options", "template_kwargs")

# Names that always mean a secret.
_ALWAYS = re.compile(
    r"(^|_)(pass(wd|phrase)?|pwd?|secrets?|credentials?|auth|authorization|bearer|cookies?|jwt)\d*$|^token\d*$"
    r"|(^|_)(access|auth|bearer|hf|private|secret|session|subscription)_?(key|token)|api_?(key|token)|password"
)
# Names that mean one unless the value looks plain: openai_key, but also sort_key.
_PERHAPS = re.compile(r"keys?\d*$|(^|_)(token|secret|pat|sig|signature)\d*(_|$)")
# Names of facts about a secret, such as api_key_file or max_token.
_ABOUT_ONE = re.compile(r"_(length|len|count|file|path|env|var|name|url)$|^(max|min|num)_")
# Values that look plain: words, a special token, a sentence, or anything short.
_PLAIN = re.compile(r"[A-Za-z]{1,15}([_.]([A-Za-z]{1,15}|\d{1,2}))*|[<\[].*|.*\s.*|.{0,5}", re.DOTALL)
_NUMERIC_PASSWORD = re.compile("(?i)(password|passwd|api_?key)$")
# Secrets within a longer text. The group `secret` is hidden. With a group `name`, that must name a secret.
_IN_TEXT = (
    # scheme://user:SECRET@host
    re.compile(r"://[^\s:/]*:(?P<secret>[^\s/]+|(?!\d{4,5}/|80/|443/)[^\s@]+)@"),
    # scheme://SECRET@host
    re.compile(r"://(?P<secret>[^\s:/@]{16,})@(?![^\s/]*@)"),
    # user:SECRET@host:port
    re.compile(r"^[\w.-]+:(?P<secret>[^\s/]+)@[\w.-]+(?=[:/])"),
    # Bearer SECRET
    re.compile(r"\b(?:Bearer|Basic) +(?P<secret>(?=\S*[\d=_-])[\w.~+/=-]{8,})"),
    # name=SECRET, in a query or a command line
    re.compile(r"(?:^|(?<=[?&;#\s]))-{0,2}(?P<name>[\w-]{1,40})=(?P<secret>[^\s&;#]+)"),
    # --name SECRET
    re.compile(r"(?<!\S)--(?P<name>[\w-]{1,40}) +(?P<secret>[^\s-]\S*)"),
    # name: SECRET, in a header or in JSON
    re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,40})["']?: +["']?(?P<secret>(?=[^\s"']*[\d_-])[^\s"',}]{6,})"""),
    # a key with a well-known prefix
    re.compile(r"\b(?P<secret>(?:sk-|hf_|ghp_|github_pat_)[\w-]{16,})"),
)

KeyPath = tuple[str | int, ...]  # the keys and list indexes that lead to a value in nested settings
_known: set[str] = set()  # the secrets that `scrubbed` hides


def redacted(settings: Any) -> Any:
    """A copy of nested settings, without their secrets."""
    values = dict(leaves(settings))
    return mapped(settings, lambda path, value: _redacted_value(_with_label(path, values), value))


def secrets_in(settings: Any) -> Iterator[tuple[KeyPath, Any]]:
    """The values that `redacted` changes, with their paths."""
    for (path, value), (_, shown) in zip(leaves(settings), leaves(redacted(settings)), strict=True):
        if shown is not value:
            yield path, value


def remember_secrets(settings: Any) -> None:
    """From now on, `scrubbed` hides the secrets of these settings, and those of the environment variables."""
    variables = {}
    for name, value in os.environ.items():
        is_a_path = value.startswith("/")
        if len(value) >= SHORTEST_IN_VARIABLE and not is_a_path:
            variables[name] = value
    everything = [settings, {"options": variables}]  # as a free table, in which names are judged too
    shown = dict(leaves(redacted(everything)))
    for path, value in secrets_in(everything):
        text = str(value)
        found = list(_secrets_within(text))
        if shown[path] == HIDDEN:
            found.append(text)
        _known.update(secret for secret in found if len(secret) >= SHORTEST and HIDDEN not in secret)


def scrubbed(text: str) -> str:
    """Text without the secrets that this process knows, such as an error that quotes one."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value within nested dicts and lists, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def mapped(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy of nested dicts and lists, with `change(path, value)` in place of each value."""
    if isinstance(value, dict):
        return {key: mapped(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change, (*path, place)) for place, item in enumerate(value)]
    return change(path, value)


def _with_label(path: KeyPath, values: dict[KeyPath, Any]) -> KeyPath:
    """In a list such as ["--api-key", "..."], a flag or a header names the item after it. Add that name to the path."""
    if not path or not isinstance(path[-1], int):
        return path
    parent, index = path[:-1], path[-1]
    label = values.get((*parent, index - 1))
    if not isinstance(label, str):
        return path
    is_second_of_a_pair = index == 1 and (*parent, 2) not in values
    if label.startswith("--") or is_second_of_a_pair:
        return (*path, label)
    return path


def _redacted_value(path: KeyPath, value: Any) -> Any:
    if _is_named_secret(path, value):
        return HIDDEN
    if isinstance(value, str):
        for pattern in _IN_TEXT:
            if any(map(_holds_a_secret, pattern.finditer(value))):
                value = pattern.sub(_without_secret, value)
    return value


def _is_named_secret(path: KeyPath, value: Any) -> bool:
    """Whether the value's name makes all of it a secret."""
    names = _names_in_free_table(path)
    if type(value) is int:  # of numbers, only a password counts: a game may have a `secret` one
        return any(_NUMERIC_PASSWORD.search(name) for name in names)
    if not isinstance(value, str) or value in ("", HIDDEN):
        return False
    return any(_names_a_secret(name, value) for name in names)


def _names_in_free_table(path: KeyPath) -> list[str]:
    """The part of a path that the user named. None of our own keys holds a secret as its whole value."""
    for depth, key in enumerate(path):
        if key in _FREE_TABLES:
            return [name for name in path[depth + 1 :] if isinstance(name, str)]
    return []


def _names_a_secret(name: str, value: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[^a-zA-Z0-9]", "_", name).lower().strip("_")
    if _ABOUT_ONE.search(snake_case):
        return False
    if _ALWAYS.search(snake_case):
        return True
    return bool(_PERHAPS.search(snake_case)) and not _PLAIN.fullmatch(value)


def _secrets_within(text: str) -> Iterator[str]:
    """Each secret in the text, in every form in which an error may quote it."""
    for pattern in _IN_TEXT:
        for match in filter(_holds_a_secret, pattern.finditer(text)):
            yield match["secret"]
            yield unquote(match["secret"])
            if match[0].startswith("://"):  # user:password is long enough to look for, however short the password is
                yield match[0].removeprefix("://").removesuffix("@")


def _holds_a_secret(match: re.Match[str]) -> bool:
    name = match.groupdict().get("name")
    return match["secret"] != HIDDEN and (name is None or _names_a_secret(name, match["secret"]))


def _without_secret(match: re.Match[str]) -> str:
    if not _holds_a_secret(match):
        return match[0]
    before = match.string[match.start() : match.start("secret")]
    after = match.string[match.end("secret") : match.end()]
    return before + HIDDEN + after
