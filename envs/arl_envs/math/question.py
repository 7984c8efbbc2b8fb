"""What a problem asks for, which says what a bare number in its answer means."""

import re

_ASKS = r"\?|\b(?:find|compute|determine|evaluate|calculate|solve|convert)\b"


def question_of(problem: str) -> str:
    """From the last sentence that asks for something, to the end."""
    sentences = re.split(r"(?<=[.?!])\s+", problem)
    asking = [place for place, sentence in enumerate(sentences) if re.search(_ASKS, sentence, re.IGNORECASE)]
    return " ".join(sentences[max(asking, default=0) :])


def asks_for_percent(problem: str) -> bool:
    return bool(re.search(r"(?i)(?<![\d$] )percent|(?<![\d\\])\\?%", question_of(problem)))


def asks_for_a_rate(problem: str) -> bool:
    return bool(re.search(r"(?i)\brate\b", question_of(problem)))


def asked_base(problem: str) -> str | None:
    """In digits or in words."""
    mention = r"(?:base[\s$-]*(\w+)|(binary|octal|hexadecimal))"
    named = re.findall(rf"(?i)\b(?:to|in|into) {mention}", problem) or re.findall(f"(?i){mention}", problem)
    return "".join(named[-1]).lower() if named else None


def asked_variable(problem: str) -> str | None:
    found = re.search(r"(?i:solve for|find|value of|what is) \$?([a-zA-Z])\$?[.?]", question_of(problem))
    return found[1] if found else None


def asks_for(expression: str, problem: str) -> bool:
    """As "find 2a + b" does for 2a+b."""
    wording = rf"(?i:find|compute|evaluate|determine|whatis|valueof)\$*{re.escape(expression)}[$.?]"
    return bool(re.search(wording, "".join(problem.split())))
