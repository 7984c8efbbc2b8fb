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


def _index_units() -> tuple[dict[str, str], dict[str, str]]:
    """The name of the unit for each spelling, and the kind of quantity for each name."""
    names: dict[str, str] = {}
    kinds = {}
    for kind, units in _UNITS.items():
        for unit in units.split(","):
            spellings = unit.split()
            names |= dict.fromkeys(spellings, spellings[0])
            kinds[spellings[0]] = kind
    return names, kinds


_NAMES, _KINDS = _index_units()
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# After a number these are no unit: they change it, or hedge it.
_QUALIFIER = re.compile(
    r"not|no|isn|is|or|and|if|but|more|less|fewer|greater|least|most|than|over|under|above|below|about|maybe|wrong|"
    r"plus|minus|time|negative|root|factorial|half|halve|third|quarter|lakh|crore|mille|\w+illion|double.?|triple.?|twice|"
    r"(four|fif|six|seven|eigh|nin|ten|hundred|thousand|million)th|ten|score|gross|binary|octal|hexadecimal|base"
)
_POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}  # square feet
_POWERS_AFTER = {"squared": 2, "cubed": 3}  # feet squared
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_BASES = {word: base for base, word in enumerate(_NUMBERS, 2)} | {"binary": 2, "octal": 8, "hexadecimal": 16, "hex": 16}
SHORTEST_NOUN = 4  # letters. A shorter word after a number may be a variable or a scale, as k and bn are
_UNIT_START = r"«[^«»]*»|[°%¢€]|[A-Za-z]+"  # marked words, a sign or bare letters
_UNIT_SUFFIX = re.compile(rf"(?:{_UNIT_START})(?:[\s/.]|«[^«»]*»|[A-Za-z°%]|\^\{{-?\d\}})*")
_DIGITS_AND_BASE = re.compile(  # 52_8, 52 (base eight) or 101 in binary
    r"(-?[0-9A-F][0-9A-Fa-f.]*) ?(?:_ ?\{? ?\(?|\(? ?(?:in )?base |(?<= )(?:in )?(?=bin|oct|hex))(\d+|[a-z]+) ?\)? ?\}?"
)


@dataclass(frozen=True, slots=True)
class Quantity:
    value: str
    unit: tuple[str, ...] = ()  # such as ("meter", "^2")


def quantity(text: str, problem: str, *, expects_unit: bool = False) -> Quantity:
    """Split a text into its value and its unit.

    Bare letters after a number are variables, unless they spell a word, or the other answer has a unit.
    """
    text = text.replace(r"\$", "$")
    if money := re.fullmatch(r"(-?) ?([$€£]) ?(.+)", text):
        sign, currency, amount = money.groups()
        rest = quantity(sign + amount, problem)
        return Quantity(rest.value, rest.unit or (_NAMES[currency],))

    for match in re.finditer(rf"\\[A-Za-z]+|{_UNIT_START}", text):  # the first form passes over a LaTeX command
        token = match[0]
        before = text[: match.start()]
        value = before.strip()
        suffix = text[match.start() :]
        if token == "°" and re.search(r"\\(sin|cos|tan|cot|sec|csc)", value):  # an argument's, not the answer's
            break
        if not value or not _UNIT_SUFFIX.fullmatch(suffix):
            continue
        is_marked_or_sign = token.startswith((OPEN_TEXT, "°", "%", "¢", "€"))
        is_word = len(token) >= SHORTEST_NOUN and before.endswith(" ")
        is_known_unit = _name(token) in _KINDS and (len(token) > 1 or expects_unit)
        if is_marked_or_sign or is_word or is_known_unit:
            return _with_unit(value, unmarked(suffix), problem) or Quantity(text)
    return Quantity(text)


def in_base(text: str) -> tuple[str, int] | None:
    """The digits and the base of a number such as 52_8."""
    match = _DIGITS_AND_BASE.fullmatch(" ".join(unmarked(text).split()))
    if match is None:
        return None
    digits, base_name = match.groups()
    is_subscripted_variable = re.fullmatch("[A-F]", digits)
    base = int(base_name) if base_name.isdecimal() else _BASES.get(base_name)
    if base is None or is_subscripted_variable:
        return None
    return digits.upper().lstrip("0") or "0", base


def fits_problem(unit: tuple[str, ...], problem: str) -> bool:
    """False if the question asks for another unit. If it asks for none, a measure must be in one of the problem's."""
    text = problem.lower().replace(r"\$", " dollar ").replace(r"\circ", " degree ")
    for index, name in enumerate(unit):
        if name == "/":  # what it is divided by is not checked
            break
        kind = _KINDS.get(name, "other")
        if kind == "other":
            continue
        asked = _asked_units(text, kind)
        if asked:
            if name not in asked:
                return False
            following = unit[index + 1 : index + 2]
            if asked[name] and following != (asked[name],):
                return False
        elif kind in ("length", "mass", "volume"):
            mentioned = _mentioned_units(text, kind)
            if mentioned and name not in mentioned:
                return False
    return True


def _asked_units(problem: str, kind: str) -> dict[str, str]:
    """The units of one kind that the question asks for, each with its power, such as "^2", or with ""."""
    phrase = r"\b(?:how many|in|nearest|number of) (?:(square|cubic) )?([a-z]+)\b"
    asked = {}
    for power, word in re.findall(phrase, question_of(problem)):
        if _KINDS.get(_name(word)) == kind:
            asked[_name(word)] = f"^{_POWERS_BEFORE[power]}" if power else ""
    return asked


def _mentioned_units(problem: str, kind: str) -> set[str]:
    words = re.findall(r"[a-z]{2,}|(?<=\d )[mgl]\b", problem)
    names = {_name(word) for word in words if word != "in"}
    return {name for name in names if _KINDS.get(name) == kind}


def _is_a_noun(word: str, problem: str) -> bool:
    """Whether the word names what is counted, as in 5 apples."""
    if re.search(rf"(?i)how many (\w+ )?{re.escape(word)}\b", problem):
        return True
    if _QUALIFIER.fullmatch(_name(word)) or not word.isascii():
        return False
    if len(word) >= SHORTEST_NOUN or word in ("st", "nd", "rd", "th"):
        return True
    return len(word) > 1 and bool(re.search(rf"(?i)\b{re.escape(word)}\b", problem))


def _with_unit(value: str, suffix: str, problem: str) -> Quantity | None:
    """Read the text after a value as scales and a unit. None if it is anything else."""
    suffix = re.sub(r"\bmph\b", "mile/hour", suffix.replace(".", ""))
    unit: list[str] = []
    pending_power = ""  # from a word such as square, which comes before its unit
    for token in re.findall(r"\^\{-?\d\}|[^\W\d]+|\S", suffix):
        name = _name(token)
        if name in _SCALES and not unit:
            value = rf"({value})\cdot{_SCALES[name]}"
        elif name in _POWERS_BEFORE:
            pending_power = f"^{_POWERS_BEFORE[name]}"
        elif name in _POWERS_AFTER or name.startswith("^"):
            if not unit:  # it is the value that is raised
                return None
            exponent = _POWERS_AFTER.get(name) or name.strip("^{}")
            unit.append(f"^{exponent}")
        elif token == "M":  # more likely million than meter
            return None
        elif name in _KINDS or name in ("/", "per") or _is_a_noun(token, problem):
            unit.append("/" if name == "per" else name)
            if pending_power:
                unit.append(pending_power)
                pending_power = ""
        else:
            return None
    if pending_power and not unit:  # squares are what is counted
        unit.append("square")
    return Quantity(value, tuple(unit))


def _name(word: str) -> str:
    """A unit's name for any of its spellings. Any other word comes back in lower case and in the singular."""
    word = word.lower()
    may_be_plural = len(word) > 2 and word not in ("less", "plus", "minus")
    singular = word.removesuffix("s") if may_be_plural else word
    return _NAMES.get(word) or _NAMES.get(singular) or singular
