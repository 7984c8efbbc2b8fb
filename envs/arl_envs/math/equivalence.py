"""Decides whether an answer has the reference's value. docs/environments.md gives the rules.

It compares the structure here, as text, and hands only single expressions to the grader in the sandbox.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from arl_envs.math.question import asked_base, asked_variable, asks_for, asks_for_a_rate, asks_for_percent
from arl_envs.math.spelling import OPEN_TEXT, enclosed, normalized, split, squeezed, unmarked
from arl_envs.math.units import fits_problem, in_base, quantity

LONGEST_ANSWER = 1000  # characters
DEEPEST = 20  # brackets within brackets
_GREEK = "alpha|beta|gamma|delta|Delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|varphi|psi|omega|ell"
_NAME = rf"(?:[A-Za-hj-z]|\\(?:{_GREEK})|«[^«»]*»)(?:_\w|_\{{[^{{}}]*\}})?'*"
_POINTS = r"(?:m?\\angle)?[A-Z]{1,3}|\|[A-Z]{2}\||\\overline\{[A-Z]{2}\}"
_UNKNOWN = re.compile(rf"{_NAME}(?:(?:\^\{{-1\}})?\([^()]+\))?|\((?:{_NAME},)+{_NAME}\)|{_POINTS}|[A-Z][a-z]+")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}(.*)\\end\{[pb]?matrix\}")
_MIRRORED = {">": "<", "≥": "≤"}


def is_right(problem: str, reference: str, answer: str, ask: Callable[[str, list[str]], bool]) -> bool:
    """`ask` calls a function of symbolic.py."""
    if squeezed(reference) == squeezed(answer):
        return True
    if len(answer) > max(LONGEST_ANSWER, 2 * len(reference)) or re.search(
        rf"(?:(?:\\?[({{\[]) ?){{{DEEPEST}}}", answer
    ):
        return False
    return _Comparison(problem, ask).same(normalized(reference), normalized(answer))


@dataclass(frozen=True, slots=True)
class _Comparison:
    problem: str
    ask: Callable[[str, list[str]], bool]

    def same(self, reference: str, answer: str) -> bool:
        if squeezed(reference) == squeezed(answer):
            return True
        wanted, given = _items(reference), _items(answer)
        if len(wanted) > 1 and len(given) == 1:
            given = _members(answer, may_be_a_list=len(wanted) > 2 or not enclosed(reference))
        if (point := _as_point(wanted)) and not _as_point(given):
            return self._same_item(point, answer if len(given) == 1 else f"({answer})")
        if (point := _as_point(given)) and len(wanted) == 1:
            return self._same_item(reference, point)
        if len(wanted) != len(given):
            return False
        for item in wanted:
            match = next((one for one in given if self._same_item(item, one)), None)
            if match is None:
                return False
            given.remove(match)
        return True

    def _same_item(self, reference: str, answer: str) -> bool:
        """Each side of the answer's equation must have the value, so a false one is wrong."""
        wanted_sides, given_sides = _sides(reference), _sides(answer)
        wanted_name, wanted = _named(wanted_sides)
        given_name, given = _named(given_sides)
        if given_name is None and len(given) == 2 and len(wanted_sides) == 1 and self._is_asked_for(given[0]):
            given = given[1:]
        asked = wanted_name or (asked_variable(self.problem) if len(given_name or "") == 1 else None)
        same_name = None in (asked, given_name) or asked == given_name
        exact, *rounded = split(answer, "≈")[::2]
        if rounded and exact and not _UNKNOWN.fullmatch(squeezed(exact)):
            values = [quantity(text, self.problem).value for text in (given[-1], rounded[0])]
            if not self.ask("is_near", values):
                return False
        if same_name and all(self._same_value(one, other) for one in wanted for other in given):
            return True
        is_solved = wanted_name is not None and not re.search("[a-zA-Z]", re.sub(r"\\[a-z]+", "", wanted[0]))
        are_equations = len(wanted_sides) == len(given_sides) == 2
        return are_equations and not is_solved and self.ask("same_equation", [*wanted_sides, *given_sides])

    def _is_asked_for(self, expression: str) -> bool:
        """As a + b is in the answer a + b = 5."""
        expression = squeezed(expression)
        has_a_variable = re.search("[a-zA-Z]", re.sub(r"\\[a-z]+", "", expression))
        is_a_sum = re.fullmatch(r"[a-z](\+[a-z])+", expression) and "sum" in self.problem
        return bool(is_a_sum or (has_a_variable and asks_for(expression, self.problem)))

    def _same_value(self, reference: str, answer: str) -> bool:
        if squeezed(reference) == squeezed(answer):
            return True
        (wanted_form, wanted), (given_form, given) = _structure(reference), _structure(answer)
        if {wanted_form, given_form} == {":", ""} and len(wanted + given) == 3:  # a ratio, beside a number
            return self._same_quantity(*("({})/({})".format(*one) if one[1:] else one[0] for one in (wanted, given)))
        if wanted_form != given_form or len(wanted) != len(given):
            return False
        if not wanted_form:
            return self._same_quantity(wanted[0], given[0])
        return all(map(self.same, wanted, given))

    def _same_quantity(self, reference: str, answer: str) -> bool:
        if in_base(reference) or in_base(answer):
            return self._same_digits(reference, answer)
        read = partial(quantity, problem=self.problem)
        wanted = read(reference)
        given = read(answer, expects_unit=bool(wanted.unit))
        if given.unit and not wanted.unit and (with_unit := read(reference, expects_unit=True)).unit == given.unit:
            wanted = with_unit
        if wanted.unit == ("percent",) and not given.unit:
            return any(self._same_expression(value, given.value) for value in (wanted.value, f"({wanted.value})/100"))
        if given.unit == ("percent",) and not wanted.unit and not asks_for_percent(self.problem):
            values = [f"({given.value})/100", *([given.value] if asks_for_a_rate(self.problem) else [])]
            return any(self._same_expression(wanted.value, value) for value in values)
        if given.unit and given.unit != wanted.unit:
            is_in_radians = given.unit == ("degree",) and r"\pi" in wanted.value
            if wanted.unit or is_in_radians or not fits_problem(given.unit, self.problem):
                return False
        return self._same_expression(wanted.value, given.value)

    def _same_digits(self, reference: str, answer: str) -> bool:
        """The base may be left out on one side, if it is the one that the problem asks for."""
        base = asked_base(self.problem) or "10"
        wanted, given = (in_base(text) or in_base(f"{text}_{base}") for text in (reference, answer))
        return wanted == given

    def _same_expression(self, reference: str, answer: str) -> bool:
        if squeezed(reference) == squeezed(answer):
            return True
        if _is_words(reference) or answer.startswith(OPEN_TEXT):
            return _as_words(reference) == _as_words(answer)
        if re.fullmatch(r"-?\d+ -?\d+", f"{reference} {answer}"):
            return int(reference) == int(answer)
        return self.ask("same_value", [unmarked(reference), unmarked(answer)])


def _items(text: str) -> list[str]:
    """The members of a list, a set or a union. A ± makes two."""
    if (pair := enclosed(text)) and pair[0] in ("{", r"\{"):
        text = pair[1]
    items = []
    for item in split(text, ",", r"\cup")[::2]:
        signs = ("+", "-") if r"\pm" in item and not enclosed(item) else ("",)
        items += [re.sub(r"\\pm(?![a-z])", sign, item) if sign else item for sign in signs]
    return items


def _members(answer: str, *, may_be_a_list: bool) -> list[str]:
    """Of x ∈ {1, 2}, or of a list as Python prints it, which with two members could also be an interval."""
    _, (*_, value) = _named(_sides(answer))
    pair = enclosed(value)
    if pair and may_be_a_list and pair[0] + pair[2] == "[]" and value == answer:
        return _items(pair[1])
    return _items(value if pair and pair[0] == r"\{" else answer)


def _as_point(items: list[str]) -> str | None:
    """y = 2, x = 1 is (x,y) = (1,2)."""
    named = {name: values[0] for name, values in map(_named, map(_sides, items)) if name and len(values) == 1}
    if len(items) < 2 or len(named) != len(items):
        return None
    names = sorted(named) if set(named) <= set("xyz") or set(named) <= set("abcd") else list(named)
    return f"({','.join(names)})=({','.join(named[name] for name in names)})"


def _sides(item: str) -> list[str]:
    """The sides of an equation. 1 < x ≤ 2 is read as x = (1,2], and what follows an ≈ is only a remark."""
    exact, *rounded = split(item, "≈")[::2]
    if rounded and (not exact or _UNKNOWN.fullmatch(squeezed(exact))):
        exact = rounded[0]
    terms, signs = _chain(exact)
    unknowns = [place for place, term in enumerate(terms) if re.fullmatch(_NAME, term) and term != r"\infty"]
    if not signs or len(unknowns) != 1 or unknowns[0] > 1 or len(terms) - unknowns[0] > 2:
        return split(exact, "=")[::2]
    (place,) = unknowns
    opening, low = ("(", r"-\infty") if place == 0 else ("(" if signs[0] == "<" else "[", terms[0])
    closing, high = (")", r"\infty") if place == len(signs) else (")" if signs[-1] == "<" else "]", terms[-1])
    return [terms[place], f"{opening}{low},{high}{closing}"]


def _chain(text: str) -> tuple[list[str], list[str]]:
    """An inequality's terms from the lowest up, and the signs between them."""
    parts = split(text, "<", "≤", *_MIRRORED)
    terms, signs = parts[::2], parts[1::2]
    if set(signs) <= _MIRRORED.keys():
        return terms[::-1], [_MIRRORED[sign] for sign in reversed(signs)]
    return ([text], []) if set(signs) & _MIRRORED.keys() else (terms, signs)


def _named(sides: list[str]) -> tuple[str | None, list[str]]:
    """The unknown that an equation gives a value to, and the other sides."""
    if len(sides) > 1:
        for name, rest in ((sides[0], sides[1:]), (sides[-1], sides[:-1])):
            if _UNKNOWN.fullmatch(squeezed(name)):
                return squeezed(name), rest
    return None, sides


def _structure(text: str) -> tuple[str, list[str]]:
    """A form, which must be the same on both sides, and its parts in order. A single value has the form ""."""
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&")[::2] for row in split(matrix[1], "\\\\")[::2] if row]
        is_vector = all(len(row) == 1 for row in rows)
        return "()" if is_vector else str([len(row) for row in rows]), [cell for row in rows for cell in row]
    if len(items := _items(text)) > 1:
        return "set", [",".join(items)]
    if (pair := enclosed(text)) and len(parts := split(pair[1], ",")[::2]) > 1:
        return pair[0] + pair[2], parts
    terms, signs = _chain(text)
    if signs:
        return "".join(signs), terms
    for sign in ("≠", ":"):
        if len(parts := split(text, sign)[::2]) > 1:
            return sign, parts
    return "", items


def _is_words(text: str) -> bool:
    """Two letters are a product, and so are more in the alphabet's order, as in abc."""
    is_product = (len(text) < 3 or list(text) == sorted(text)) and text.lower() != "no"
    return text.startswith(OPEN_TEXT) or (text.isalpha() and not is_product)


def _as_words(text: str) -> list[str]:
    return unmarked(text).casefold().strip("(). ").split()
