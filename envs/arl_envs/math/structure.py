"""Takes a normalized answer apart: into the items of a list, the sides of an equation, or the cells of a matrix."""

import re
from typing import NamedTuple

from arl_envs.math.spelling import enclosed, split, split_with_separators, squeezed

_GREEK = "alpha|beta|gamma|delta|Delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|varphi|psi|omega|ell"
_VARIABLE = rf"(?:[A-Za-hj-z]|\\(?:{_GREEK})|«[^«»]*»)(?:_\w|_\{{[^{{}}]*\}})?'*"  # x, \theta or a_{n+1}, but not i
_VARIABLE_OR_CALL = rf"{_VARIABLE}(?:(?:\^\{{-1\}})?\([^()]+\))?"  # also f(2) and f^{-1}(2)
_TUPLE = rf"\((?:{_VARIABLE},)+{_VARIABLE}\)"
_GEOMETRY = r"(?:m?\\angle)?[A-Z]{1,3}|\|[A-Z]{2}\||\\overline\{[A-Z]{2}\}"
_WORD = r"[A-Z][a-z]+"
_UNKNOWN = re.compile(f"{_VARIABLE_OR_CALL}|{_TUPLE}|{_GEOMETRY}|{_WORD}")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}(.*)\\end\{[pb]?matrix\}")
_MIRRORED = {">": "<", "≥": "≤"}

SINGLE_VALUE = ""
RATIO = ":"


class Assignment(NamedTuple):
    """x = 2+3 = 5 has the name x and two values. Where no side is an unknown, the name is None."""

    name: str | None
    values: list[str]


class Structure(NamedTuple):
    form: str  # equal for two answers whose parts can be compared in order
    parts: list[str]


def is_unknown(text: str) -> bool:
    """Whether the text is something that an answer may give a value to."""
    return _UNKNOWN.fullmatch(squeezed(text)) is not None


def has_a_variable(text: str) -> bool:
    without_commands = re.sub(r"\\[a-z]+", "", text)
    return re.search("[a-zA-Z]", without_commands) is not None


def items_of(text: str) -> list[str]:
    """The members of a list, a set or a union. A ± makes two."""
    brackets = enclosed(text)
    if brackets and brackets.opening in ("{", r"\{"):
        text = brackets.content
    items = []
    for item in split(text, ",", r"\cup"):
        if r"\pm" in item and not enclosed(item):
            items += [re.sub(r"\\pm(?![a-z])", sign, item) for sign in "+-"]
        else:
            items.append(item)
    return items


def members_of(answer: str, *, may_be_a_list: bool) -> list[str]:
    """The members of x ∈ {1, 2}, or of a list as Python prints it, which with two could also be an interval."""
    value = assignment_in(sides_of(answer)).values[-1]
    brackets = enclosed(value)
    if brackets is None:
        return items_of(answer)
    is_python_list = brackets.opening == "[" and brackets.closing == "]" and value == answer
    if is_python_list and may_be_a_list:
        return items_of(brackets.content)
    return items_of(value if brackets.opening == r"\{" else answer)


def as_point(items: list[str]) -> str | None:
    """y = 2, x = 1 is (x,y) = (1,2). None unless each item gives one value to an unknown of its own."""
    if len(items) < 2:
        return None
    coordinates = {}
    for item in items:
        name, values = assignment_in(sides_of(item))
        if not name or len(values) != 1 or name in coordinates:
            return None
        coordinates[name] = values[0]
    names = list(coordinates)
    has_a_usual_order = set(names) <= set("xyz") or set(names) <= set("abcd")
    if has_a_usual_order:
        names.sort()
    values = [coordinates[name] for name in names]
    return f"({','.join(names)})=({','.join(values)})"


def sides_of(item: str) -> list[str]:
    """The sides of an equation. 1 < x ≤ 2 is read as x = (1,2], and what follows an ≈ is only a remark."""
    exact, *rounded = split(item, "≈")
    if rounded and (not exact or is_unknown(exact)):  # in x ≈ 2, the remark is all there is
        exact = rounded[0]
    return _as_interval(exact) or split(exact, "=")


def assignment_in(sides: list[str]) -> Assignment:
    if len(sides) > 1 and is_unknown(sides[0]):
        return Assignment(squeezed(sides[0]), sides[1:])
    if len(sides) > 1 and is_unknown(sides[-1]):
        return Assignment(squeezed(sides[-1]), sides[:-1])
    return Assignment(None, sides)


def structure_of(text: str) -> Structure:
    if matrix := _MATRIX.fullmatch(text):
        return _matrix_structure(matrix[1])
    items = items_of(text)
    if len(items) > 1:
        return Structure("set", [",".join(items)])
    if brackets := enclosed(text):
        parts = split(brackets.content, ",")
        if len(parts) > 1:
            return Structure(brackets.opening + brackets.closing, parts)
    terms, signs = _inequality(text)
    if signs:
        return Structure("".join(signs), terms)
    for sign in ("≠", RATIO):
        parts = split(text, sign)
        if len(parts) > 1:
            return Structure(sign, parts)
    return Structure(SINGLE_VALUE, items)


def _matrix_structure(body: str) -> Structure:
    rows = [split(row, "&") for row in split(body, "\\\\") if row]
    cells = [cell for row in rows for cell in row]
    widths = [len(row) for row in rows]
    if all(width == 1 for width in widths):  # a column vector equals a tuple
        return Structure("()", cells)
    return Structure(str(widths), cells)


def _as_interval(text: str) -> list[str] | None:
    """The variable and the interval of an inequality that bounds one variable, on one side or on both."""
    terms, signs = _inequality(text)
    variables = [index for index, term in enumerate(terms) if re.fullmatch(_VARIABLE, term)]
    if not signs or len(variables) != 1:
        return None
    (index,) = variables
    below = terms[:index]
    above = terms[index + 1 :]
    if len(below) > 1 or len(above) > 1:
        return None
    start = r"(-\infty"
    if below:
        start = ("(" if signs[0] == "<" else "[") + below[0]
    end = r"\infty)"
    if above:
        end = above[0] + (")" if signs[-1] == "<" else "]")
    return [terms[index], f"{start},{end}"]


def _inequality(text: str) -> tuple[list[str], list[str]]:
    """An inequality's terms from the lowest up, and the signs between them. Any other text has no signs."""
    terms, signs = split_with_separators(text, "<", "≤", *_MIRRORED)
    descending = [sign in _MIRRORED for sign in signs]
    if all(descending):
        return terms[::-1], [_MIRRORED[sign] for sign in reversed(signs)]
    if any(descending):
        return [text], []
    return terms, signs
