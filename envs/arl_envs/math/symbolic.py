"""Compares single expressions with SymPy. This file runs inside the sandbox, and answers each line with 0 or 1."""

import json
import logging
import os
import re
import signal
import sys
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig

ROUNDED_DIGITS = 6  # a decimal with this many may stand for a number that has no end, such as 1/3
FLOAT_DIGITS = 14  # beyond these, what Python prints is the noise of its floats
_DECIMAL = re.compile(r"([+-]?\d*\.\d*[1-9])0*(?: ?\\(?:times|cdot) ?10\^\{(-?\d+)\})?")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}")


def same_value(reference: str, answer: str) -> bool:
    wanted = _parse(reference)
    given = _parse(answer)
    if wanted == given or _is_zero(wanted - given):
        return not wanted.has(sympy.nan, sympy.zoo)
    return _rounds_to(wanted, answer) or _rounds_to(given, reference)


def same_equation(*sides: str) -> bool:
    """Each says that something is 0, and those two things differ by a constant factor."""
    left, right, other_left, other_right = map(_parse, sides)
    wanted = left - right
    given = other_left - other_right
    factor = sympy.simplify(wanted / given)
    return bool(wanted.free_symbols and factor.is_number and factor.is_finite and factor.is_nonzero)


def is_near(exact: str, rounded: str) -> bool:
    """Whether the two sides of an ≈ are within a tenth of each other."""
    value = _parse(exact)
    estimate = _parse(rounded.removesuffix(r"\ldots").removesuffix(r"\dots").rstrip("."))
    return bool(abs(value - estimate) <= abs(value) / 10)


def _parse(text: str) -> Any:
    text = re.sub(r"(\d+(?:\.\d+)?)°", r"{\\frac{\1\\pi}{180}}", text)  # degrees to radians
    without_log_bases = re.sub(r"\\[a-z]+_\{?\d+", "", text)
    # The parser would drop these, or add numbers that stand side by side.
    if re.search(r"[°%,]|\d \d|\d ?_", without_log_bases):
        raise ValueError(text)
    text = _REPEATING.sub(_as_fraction, text)
    text = re.sub(r"(?<![_\d])(\d+) ?(?=\()|(\)) ?(?=[\d(]|\\frac)", r"\1\2\\cdot ", text)  # 2(3) is a product
    expression = latex2sympy(
        text,
        normalization_config=NormalizationConfig(malformed_operators=True, boxed="none"),
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )
    exact = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    return expression.xreplace(exact | {sympy.Symbol("i"): sympy.I}).doit()


def _as_fraction(match: re.Match[str]) -> str:
    """A repeating decimal, exactly."""
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    denominator = "9" * len(period) + "0" * len(fixed)
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _is_zero(difference: Any) -> bool:
    return bool(sympy.expand(difference) == 0 or difference.equals(0))


def _rounds_to(value: Any, text: str) -> bool:
    """Whether the text is a decimal with enough digits to stand for the value."""
    match = _DECIMAL.fullmatch(text)
    if match is None or not value.is_real or not value.is_number:
        return False
    decimal = Decimal(f"{match[1]}e{match[2] or 0}")
    _, digits, exponent = decimal.as_tuple()
    error = abs(value - sympy.Rational(str(decimal)))
    if len(digits) > FLOAT_DIGITS:
        is_float_noise = error <= abs(value) / 10**FLOAT_DIGITS
        misses_an_integer = value.is_Integer and error > 1e-6
        return bool(is_float_noise and not misses_an_integer)
    if len(digits) < ROUNDED_DIGITS or _is_terminating_decimal(value):
        return False
    last_place = sympy.Integer(10) ** exponent
    return bool(2 * error <= last_place)


def _is_terminating_decimal(value: Any) -> bool:
    """Whether its denominator divides a power of ten."""
    return bool(value.is_Rational and 10 ** value.q.bit_length() % value.q == 0)


def main() -> None:
    logging.disable()
    # Only the verdicts may reach the pipe, so whatever a library prints is discarded.
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    for line in sys.stdin:
        seconds, function, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # ends the process, even in native code
        try:
            verdict = globals()[function](*arguments)
        except Exception:  # the parser raises plain exceptions for what it cannot read
            verdict = False
        os.write(replies, b"1" if verdict else b"0")


if __name__ == "__main__":
    main()
