"""Decides whether an answer has the reference's value. docs/environments.md gives the rules.

It compares the structure here, as text, and hands only single expressions to the grader in the sandbox.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from arl_envs.math import structure
from arl_envs.math.question import asked_base, asked_variable, asks_for, asks_for_a_rate, asks_for_percent
from arl_envs.math.spelling import OPEN_TEXT, enclosed, normalized, split, squeezed, unmarked
from arl_envs.math.units import Quantity, fits_problem, in_base, quantity

MAX_ANSWER_LENGTH = 1000  # characters
MAX_NESTING = 20  # brackets within brackets
_TOO_DEEP = re.compile(r"(?:(?:\\?[({\[]) ?){" + str(MAX_NESTING) + "}")
_PERCENT = ("percent",)
_DEGREE = ("degree",)

Ask = Callable[[str, list[str]], bool]  # calls a function of symbolic.py by name


def is_right(problem: str, reference: str, answer: str, ask: Ask) -> bool:
    if _same_text(reference, answer):
        return True
    if len(answer) > max(MAX_ANSWER_LENGTH, 2 * len(reference)) or _TOO_DEEP.search(answer):
        return False
    return _Comparison(problem, ask).same(normalized(reference), normalized(answer))


@dataclass(frozen=True, slots=True)
class _Comparison:
    """Works from the outside in: a list, an item, a value, a quantity, and at last an expression.

    In each method, `wanted` comes from the reference and `given` from the model's answer.
    """

    problem: str
    ask: Ask

    def same(self, reference: str, answer: str) -> bool:
        if _same_text(reference, answer):
            return True
        wanted = structure.items_of(reference)
        given = structure.items_of(answer)
        if len(wanted) > 1 and len(given) == 1:
            given = structure.members_of(answer, may_be_a_list=len(wanted) > 2 or not enclosed(reference))

        wanted_point = structure.as_point(wanted)
        given_point = structure.as_point(given)
        if wanted_point and not given_point:
            return self._same_item(wanted_point, answer if len(given) == 1 else f"({answer})")
        if given_point and len(wanted) == 1:
            return self._same_item(reference, given_point)
        return self._same_in_any_order(wanted, given)

    def _same_in_any_order(self, wanted: list[str], given: list[str]) -> bool:
        if len(wanted) != len(given):
            return False
        unmatched = list(given)
        for item in wanted:
            match = next((candidate for candidate in unmatched if self._same_item(item, candidate)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_item(self, reference: str, answer: str) -> bool:
        """Each side of the answer's equation must have the value, so a false equation is wrong."""
        wanted_sides = structure.sides_of(reference)
        given_sides = structure.sides_of(answer)
        wanted_name, wanted = structure.assignment_in(wanted_sides)
        given_name, given = structure.assignment_in(given_sides)
        if given_name is None and len(given) == 2 and len(wanted_sides) == 1 and self._is_asked_for(given[0]):
            given = given[1:]
        if not self._rounding_holds(answer, exact_value=given[-1]):
            return False
        if self._names_agree(wanted_name, given_name) and self._all_the_same_value(wanted, given):
            return True

        are_equations = len(wanted_sides) == 2 and len(given_sides) == 2
        is_solved = wanted_name is not None and not structure.has_a_variable(wanted[0])  # 2x = 10 is not x = 5
        return are_equations and not is_solved and self.ask("same_equation", [*wanted_sides, *given_sides])

    def _is_asked_for(self, expression: str) -> bool:
        """Whether the problem asks for this side of the answer, as it may for a + b in a + b = 5."""
        expression = squeezed(expression)
        if re.fullmatch(r"[a-z](\+[a-z])+", expression) and "sum" in self.problem:
            return True
        return structure.has_a_variable(expression) and asks_for(expression, self.problem)

    def _rounding_holds(self, answer: str, exact_value: str) -> bool:
        """False for an answer such as 5 ≈ 7."""
        exact, *rounded = split(answer, "≈")
        if not rounded or not exact or structure.is_unknown(exact):
            return True
        values = [quantity(text, self.problem).value for text in (exact_value, rounded[0])]
        return self.ask("is_near", values)

    def _names_agree(self, wanted_name: str | None, given_name: str | None) -> bool:
        """False for y = 5, where the reference or the problem speaks of x."""
        if given_name is None:
            return True
        if wanted_name is None and len(given_name) == 1:
            wanted_name = asked_variable(self.problem)
        return wanted_name is None or wanted_name == given_name

    def _all_the_same_value(self, wanted: list[str], given: list[str]) -> bool:
        return all(self._same_value(reference, answer) for reference, answer in product(wanted, given))

    def _same_value(self, reference: str, answer: str) -> bool:
        if _same_text(reference, answer):
            return True
        wanted = structure.structure_of(reference)
        given = structure.structure_of(answer)
        is_ratio_and_number = {wanted.form, given.form} == {structure.RATIO, structure.SINGLE_VALUE}
        if is_ratio_and_number and len(wanted.parts) + len(given.parts) == 3:
            return self._same_quantity(_as_fraction(wanted.parts), _as_fraction(given.parts))
        if wanted.form != given.form or len(wanted.parts) != len(given.parts):
            return False
        if wanted.form == structure.SINGLE_VALUE:
            return self._same_quantity(wanted.parts[0], given.parts[0])
        return all(map(self.same, wanted.parts, given.parts))

    def _same_quantity(self, reference: str, answer: str) -> bool:
        if in_base(reference) or in_base(answer):
            return self._same_digits(reference, answer)
        wanted = quantity(reference, self.problem)
        given = quantity(answer, self.problem, expects_unit=bool(wanted.unit))
        if given.unit and not wanted.unit:  # the reference's last letter may be that unit, and no variable
            with_unit = quantity(reference, self.problem, expects_unit=True)
            if with_unit.unit == given.unit:
                wanted = with_unit

        if wanted.unit == _PERCENT and not given.unit:
            readings = [wanted.value, f"({wanted.value})/100"]
            return any(self._same_expression(reading, given.value) for reading in readings)
        if given.unit == _PERCENT and not wanted.unit and not asks_for_percent(self.problem):
            readings = [f"({given.value})/100"]
            if asks_for_a_rate(self.problem):
                readings.append(given.value)
            return any(self._same_expression(wanted.value, reading) for reading in readings)
        return self._units_agree(wanted, given) and self._same_expression(wanted.value, given.value)

    def _units_agree(self, wanted: Quantity, given: Quantity) -> bool:
        """The answer may leave the unit out, or add one that fits the problem."""
        if not given.unit or given.unit == wanted.unit:
            return True
        if wanted.unit:
            return False
        if given.unit == _DEGREE and r"\pi" in wanted.value:  # the reference is in radians
            return False
        return fits_problem(given.unit, self.problem)

    def _same_digits(self, reference: str, answer: str) -> bool:
        """The base may be left out on one side, if it is the one that the problem asks for."""
        base = asked_base(self.problem) or "10"
        wanted = in_base(reference) or in_base(f"{reference}_{base}")
        given = in_base(answer) or in_base(f"{answer}_{base}")
        return wanted == given

    def _same_expression(self, reference: str, answer: str) -> bool:
        if _same_text(reference, answer):
            return True
        if _is_words(reference) or answer.startswith(OPEN_TEXT):
            return _as_words(reference) == _as_words(answer)
        if _is_integer(reference) and _is_integer(answer):
            return int(reference) == int(answer)
        return self.ask("same_value", [unmarked(reference), unmarked(answer)])


def _same_text(reference: str, answer: str) -> bool:
    return squeezed(reference) == squeezed(answer)


def _as_fraction(parts: list[str]) -> str:
    """The two parts of a ratio as one value. A single value stays as it is."""
    if len(parts) == 1:
        return parts[0]
    numerator, denominator = parts
    return f"({numerator})/({denominator})"


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"-?\d+", text) is not None


def _is_words(text: str) -> bool:
    """Two letters are a product, and so are more in the alphabet's order, as in abc."""
    if text.startswith(OPEN_TEXT) or text.lower() == "no":
        return True
    is_product = len(text) < 3 or list(text) == sorted(text)
    return text.isalpha() and not is_product


def _as_words(text: str) -> list[str]:
    return unmarked(text).casefold().strip("(). ").split()
