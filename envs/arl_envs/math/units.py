"""Takes an answer's unit, scale and base off its value, so that each can be compared."""

import re
from dataclasses import dataclass

from arl_envs.math.question import question_of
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
    r"plus|minus|time|negative|root|factorial|half|halve|third|quarter|lakh|crore|mille|\w+illion|double.?|triple.?|twice|"
    r"(four|fif|six|seven|eigh|nin|ten|hundred|thousand|million)th|ten|score|gross|binary|octal|hexadecimal|base"
)
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "squared": 2, "cubed": 3}
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_BASES = {word: base for base, word in enumerate(_NUMBERS, 2)} | {"binary": 2, "octal": 8, "hexadecimal": 16, "hex": 16}
SHORTEST_NOUN = 4  # letters. A shorter word after a number may be a variable or a scale, as k and bn are
_PART = r"«[^«»]*»|[°%¢€]|[A-Za-z]+"
_SUFFIX = re.compile(rf"(?:{_PART})(?:[\s/.]|«[^«»]*»|[A-Za-z°%]|\^\{{-?\d\}})*")
_BASE = re.compile(
    r"(-?[0-9A-F][0-9A-Fa-f.]*) ?(?:_ ?\{? ?\(?|\(? ?(?:in )?base |(?<= )(?:in )?(?=bin|oct|hex))(\d+|[a-z]+) ?\)? ?\}?"
)


@dataclass(frozen=True, slots=True)
class Quantity:
    value: str
    unit: tuple[str, ...] = ()  # such as ("meter", "^2")


def quantity(text: str, problem: str, *, expects_unit: bool = False) -> Quantity:
    """Bare letters after a number are variables, unless they spell a word, or the other answer has a unit."""
    text = text.replace(r"\$", "$")
    if money := re.fullmatch(r"(-?) ?([$€£]) ?(.+)", text):
        rest = quantity(money[1] + money[3], problem)
        return Quantity(rest.value, rest.unit or (_NAMES[money[2]],))
    for start in re.finditer(rf"\\[A-Za-z]+|{_PART}", text):
        value, suffix = text[: start.start()].strip(), text[start.start() :]
        if start[0] == "°" and re.search(r"\\(sin|cos|tan|cot|sec|csc)", value):  # an argument's, not the answer's
            break
        if not value or not _SUFFIX.fullmatch(suffix):
            continue
        is_word = len(start[0]) >= SHORTEST_NOUN and text[start.start() - 1] == " "
        is_known = _name(start[0]) in _KINDS and (len(start[0]) > 1 or expects_unit)
        if start[0][0] in OPEN_TEXT + "°%¢€" or is_word or is_known:
            return _with_unit(value, unmarked(suffix), problem) or Quantity(text)
    return Quantity(text)


def in_base(text: str) -> tuple[str, int] | None:
    """The digits and the base of a number such as 52_8."""
    match = _BASE.fullmatch(" ".join(unmarked(text).split()))
    if match is None or not (match[2].isdecimal() or match[2] in _BASES) or re.fullmatch("[A-F]", match[1]):
        return None
    return match[1].upper().lstrip("0") or "0", int(match[2]) if match[2].isdecimal() else _BASES[match[2]]


def fits_problem(unit: tuple[str, ...], problem: str) -> bool:
    """False if the question asks for another unit. If it asks for none, a measure must be in one of the problem's."""
    text = problem.lower().replace(r"\$", " dollar ").replace(r"\circ", " degree ")
    phrases = re.findall(r"\b(?:how many|in|nearest|number of) (square |cubic )?([a-z]+)\b", question_of(text))
    asked = [(_name(word), power.strip()) for power, word in phrases if _name(word) in _KINDS]
    mentioned = {_name(word) for word in re.findall(r"[a-z]{2,}|(?<=\d )[mgl]\b", text) if word != "in"}
    for place, name in enumerate(unit):
        kind = _KINDS.get(name, "other")
        powers = {other: power for other, power in asked if _KINDS[other] == kind}
        if kind == "other" or "/" in unit[:place]:
            continue
        if powers and name not in powers:
            return False
        if powers and powers[name] and unit[place + 1 : place + 2] != (f"^{_POWERS[powers[name]]}",):
            return False
        others = {other for other in mentioned if _KINDS.get(other) == kind}
        if not powers and kind in ("length", "mass", "volume") and others and name not in others:
            return False
    return True


def _is_a_noun(word: str, problem: str) -> bool:
    """One that is counted, as in 5 apples."""
    if re.search(rf"(?i)how many (\w+ )?{re.escape(word)}\b", problem):
        return True
    if _QUALIFIER.fullmatch(_name(word)) or not word.isascii():
        return False
    is_in_the_problem = len(word) > 1 and re.search(rf"(?i)\b{re.escape(word)}\b", problem)
    return len(word) >= SHORTEST_NOUN or word in ("st", "nd", "rd", "th") or bool(is_in_the_problem)


def _with_unit(value: str, suffix: str, problem: str) -> Quantity | None:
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
        elif token == "M" or not (name in (*_KINDS, "/", "per") or _is_a_noun(token, problem)):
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
