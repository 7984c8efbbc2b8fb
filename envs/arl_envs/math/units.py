"""Takes an answer's unit, scale and base off its value, so that each can be compared."""

import re
from dataclasses import dataclass

from arl_envs.math.spelling import OPEN_TEXT, unmarked

# For each kind of quantity, its units. A unit's first spelling is its name.
_UNITS = {
    "length": "millimeter millimetre mm, centimeter centimetre cm, meter metre m, kilometer kilometre km, "
    "inch inches in, foot feet ft, yard yd, mile mi",
    "mass": "milligram mg, gram g, kilogram kg, ounce oz, pound lb, ton, tonne",
    "time": "millisecond ms, second sec s, minute min, hour hr h, day, week, month, year yr",
    "volume": "milliliter millilitre ml, liter litre l, cup, pint, quart, gallon gal",
    "money": "dollar usd $, cent ¢, euro €, sterling £",
    "angle": "degree deg °, radian rad",
    "clock": "am, pm",
    "share": "percent %",
    "other": "mph, newton n, joule j, watt w, volt v, hertz hz, celsius c, fahrenheit f",
}
_NAMES = {word: unit.split()[0] for units in _UNITS.values() for unit in units.split(",") for word in unit.split()}
_KINDS = {unit.split()[0]: kind for kind, units in _UNITS.items() for unit in units.split(",")}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# After a number these are no unit: they change it, or hedge it.
_QUALIFIER = re.compile(
    r"not|no|isn|is|or|and|if|but|more|less|fewer|greater|least|most|than|over|under|above|below|about|maybe|wrong|"
    r"plus|minus|time|negative|root|factorial|half|halve|third|quarter|\w+th|lakh|crore|mille|\w+illion|k|x|y|z"
)
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "squared": 2, "cubed": 3}
_BASES = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_PART = r"«[^«»]*»|[°%¢€]|[A-Za-z]+"
_SUFFIX = re.compile(rf"(?:{_PART})(?:[\s/.]|«[^«»]*»|[A-Za-z°%]|\^\{{-?\d\}})*")
_BASE = re.compile(r"(-?[0-9A-F][0-9A-Fa-f.]*) ?(?:_ ?\{? ?\(?|\(? ?(?:in )?base )(\d+|[a-z]+) ?\)? ?\}?")


@dataclass(frozen=True, slots=True)
class Quantity:
    value: str
    unit: tuple[str, ...] = ()  # such as ("meter", "^2")


def quantity(text: str, *, expects_unit: bool = False) -> Quantity:
    """Bare letters after a number are variables, unless they spell a word, or the other answer has a unit."""
    text = text.replace(r"\$", "$")
    if money := re.fullmatch(r"(-?) ?([$€£]) ?(.+)", text):
        rest = quantity(money[1] + money[3])
        return Quantity(rest.value, rest.unit or (_NAMES[money[2]],))
    for start in re.finditer(rf"\\[A-Za-z]+|{_PART}", text):
        value, suffix = text[: start.start()].strip(), text[start.start() :]
        if not value or not _SUFFIX.fullmatch(suffix):
            continue
        is_word = len(start[0]) > 3 and text[start.start() - 1] == " "
        is_known = _name(start[0]) in _KINDS and (len(start[0]) > 1 or expects_unit)
        if start[0][0] in OPEN_TEXT + "°%¢€" or is_word or is_known:
            return _with_unit(value, unmarked(suffix)) or Quantity(text)
    return Quantity(text)


def in_base(text: str) -> tuple[str, int] | None:
    """The digits and the base of a number such as 52_8."""
    match = _BASE.fullmatch(" ".join(unmarked(text).split()))
    if match is None or not (match[2].isdecimal() or match[2] in _BASES) or re.fullmatch("[A-F]", match[1]):
        return None
    return match[1].upper().lstrip("0") or "0", int(match[2]) if match[2].isdecimal() else _BASES.index(match[2])


def fits_problem(unit: tuple[str, ...], problem: str) -> bool:
    """False if the problem speaks of this kind of quantity only in other units."""
    words = re.findall(r"[a-z]{2,}", problem.lower().replace(r"\$", " dollar ").replace(r"\circ", " degree "))
    named = {_name(word) for word in words if word not in ("in", "am")} & _KINDS.keys()
    kinds = {_KINDS[name] for name in named} - {"other"}
    return all(name in named or _KINDS.get(name) not in kinds for name in unit)


def _with_unit(value: str, suffix: str) -> Quantity | None:
    suffix = re.sub(r"\bmph\b", "mile/hour", suffix.replace(".", ""))
    unit: list[str] = []
    power = ""
    for token in re.findall(r"\^\{-?\d\}|[^\W\d]+|\S", suffix):
        name = _name(token)
        if name in _SCALES and not unit:
            value = rf"({value})\cdot{_SCALES[name]}"
        elif name in _POWERS and not name.endswith("ed"):
            power = f"^{_POWERS[name]}"
        elif name in _POWERS or name.startswith("^"):
            if not unit:
                return None
            unit.append(f"^{_POWERS.get(name) or name[2:-1]}")
        elif token == "M" or (name not in _KINDS and _QUALIFIER.fullmatch(name)):
            return None
        else:
            unit.append("/" if name == "per" else name)
            if power:
                unit.append(power)
                power = ""
    return Quantity(value, tuple(unit) or (("square",) if power else ()))


def _name(word: str) -> str:
    word = word.lower()
    singular = word.removesuffix("s") if len(word) > 2 and word not in ("less", "plus", "minus") else word
    return _NAMES.get(word) or _NAMES.get(singular) or singular
