"""Finds the keys and passwords in settings, and keeps them out of all that people read. It imports no torch."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

HIDDEN = "(hidden)"
SHORTEST = 6  # characters. A shorter secret is hidden in settings, but not looked for in other text
_FREE_TABLES = ("options", "template_kwargs")
_ALWAYS = re.compile(
    r"(^|_)(pass(wd|phrase)?|pwd?|secrets?|credentials?|auth|authorization|bearer|cookies?|jwt)\d*$|^token\d*$"
    r"|(^|_)(access|auth|bearer|hf|private|secret|session|subscription)_?(key|token)|api_?(key|token)|password"
)
_PERHAPS = re.compile(r"keys?\d*$|(^|_)(token|secret|pat|sig|signature)\d*(_|$)")  # openai_key, but also sort_key
_ABOUT_ONE = re.compile(r"_(length|len|count|file|path|env|var|name|url)$|^(max|min|num)_")
_PLAIN = re.compile(r"[A-Za-z]{1,15}([_.]([A-Za-z]{1,15}|\d{1,2}))*|[<\[].*|.*\s.*|.{0,5}", re.DOTALL)
# In each of these, the group `secret` is hidden. With a group `name`, that must name a secret.
_IN_TEXT = (
    re.compile(r"://[^\s:/]*:(?P<secret>[^\s/]+|(?!\d{4,5}/|80/|443/)[^\s@]+)@"),
    re.compile(r"://(?P<secret>[^\s:/@]{16,})@(?![^\s/]*@)"),
    re.compile(r"^[\w.-]+:(?P<secret>[^\s/]+)@[\w.-]+(?=[:/])"),
    re.compile(r"\b(?:Bearer|Basic) +(?P<secret>(?=\S*[\d=_-])[\w.~+/=-]{8,})"),
    re.compile(r"(?:^|(?<=[?&;#\s]))-{0,2}(?P<name>[\w-]{1,40})=(?P<secret>[^\s&;#]+)"),
    re.compile(r"(?<!\S)--(?P<name>[\w-]{1,40}) +(?P<secret>[^\s-]\S*)"),
    re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,40})["']?: +["']?(?P<secret>(?=[^\s"']*[\d_-])[^\s"',}]{6,})"""),
    re.compile(r"\b(?P<secret>(?:sk-|hf_|ghp_|github_pat_)[\w-]{16,})"),
)

Path = tuple[str | int, ...]
_known: set[str] = set()


def redacted(settings: Any) -> Any:
    """A copy of nested settings, without their secrets."""
    values = dict(leaves(settings))
    return mapped(settings, lambda path, value: _redacted_value(_with_label(path, values), value))


def secrets_in(settings: Any) -> Iterator[tuple[Path, Any]]:
    """The values that `redacted` changes."""
    pairs = zip(leaves(settings), leaves(redacted(settings)), strict=True)
    return ((path, value) for (path, value), (_, shown) in pairs if shown is not value)


def remember_secrets(settings: Any) -> None:
    """From now on, `scrubbed` hides the secrets of these settings, and those of the environment variables."""
    variables = {name: value for name, value in os.environ.items() if not value.startswith("/") and len(value) >= 12}
    everything = [settings, {"options": variables}]
    shown = dict(leaves(redacted(everything)))
    for path, value in secrets_in(everything):
        text = str(value)
        found = [text] if shown[path] == HIDDEN else []
        for match in _matches(text):
            found += [match["secret"], unquote(match["secret"])]
            if match[0].startswith("://"):  # however short the password is
                found.append(match[0][3:-1])
        _known.update(one for one in found if len(one) >= SHORTEST and HIDDEN not in one)


def scrubbed(text: str) -> str:
    """Text without the secrets that this process knows, such as an error that quotes one."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(value, dict):
        return {key: mapped(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change, (*path, place)) for place, item in enumerate(value)]
    return change(path, value)


def _with_label(path: Path, values: dict[Path, Any]) -> Path:
    """In a list such as ["--api-key", "..."], a flag or a header names the item after it."""
    if not path or not isinstance(place := path[-1], int):
        return path
    label = values.get((*path[:-1], place - 1))
    is_a_pair = place == 1 and (*path[:-1], 2) not in values
    return (*path, label) if isinstance(label, str) and (label.startswith("--") or is_a_pair) else path


def _redacted_value(path: Path, value: Any) -> Any:
    if _is_named_secret(path, value):
        return HIDDEN
    if isinstance(value, str):
        for pattern in _IN_TEXT:
            if any(map(_holds_a_secret, pattern.finditer(value))):
                value = pattern.sub(_without_secret, value)
    return value


def _is_named_secret(path: Path, value: Any) -> bool:
    """Only the user's own tables can hold one. Of numbers, only a password counts: a game may have a `secret` one."""
    start = next((place + 1 for place, key in enumerate(path) if key in _FREE_TABLES), len(path))
    names = [key for key in path[start:] if isinstance(key, str)]
    if type(value) is int:
        return any(re.search("(?i)(password|passwd|api_?key)$", name) for name in names)
    return isinstance(value, str) and value not in ("", HIDDEN) and any(_names_a_secret(name, value) for name in names)


def _names_a_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^a-zA-Z0-9]", "_", name).lower()
    words = words.strip("_")
    if _ABOUT_ONE.search(words):
        return False
    return bool(_ALWAYS.search(words) or (_PERHAPS.search(words) and not _PLAIN.fullmatch(value)))


def _matches(text: str) -> Iterator[re.Match[str]]:
    return (match for pattern in _IN_TEXT for match in pattern.finditer(text) if _holds_a_secret(match))


def _holds_a_secret(match: re.Match[str]) -> bool:
    name = match.groupdict().get("name")
    return match["secret"] != HIDDEN and (name is None or _names_a_secret(name, match["secret"]))


def _without_secret(match: re.Match[str]) -> str:
    if not _holds_a_secret(match):
        return match[0]
    return (
        match.string[match.start() : match.start("secret")] + HIDDEN + match.string[match.end("secret") : match.end()]
    )
