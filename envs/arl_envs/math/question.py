"""What a problem asks for, which says what a bare number in its answer means."""

import re

_ASKS = r"\?|\b(?:find|compute|determine|evaluate|calculate|solve|convert)\b"


def question_of(problem: str) -> str:
    """From the last sentence that asks for something, to the end."""
    sentences = re.split(r"(?<=[.?!])\s+", problem)
    asking = [index for index, sentence in enumerate(sentences) if re.search(_ASKS, sentence, re.IGNORECASE)]
    start = asking[-1] if asking else 0
    return " ".join(sentences[start:])


def asks_for_percent(problem: str) -> bool:
    """Whether the question speaks of a percentage, other than one that it gives as a number."""
    return bool(re.search(r"(?i)(?<![\d$] )percent|(?<![\d\\])\\?%", question_of(problem)))


def asks_for_a_rate(problem: str) -> bool:
    return bool(re.search(r"(?i)\brate\b", question_of(problem)))


def asked_base(problem: str) -> str | None:
    """The base that the answer is wanted in, in digits or in words. "To base 2" outranks any other mention."""
    base = r"(?:base[\s$-]*(\w+)|(binary|octal|hexadecimal))"
    mentions = re.findall(rf"(?i)\b(?:to|in|into) {base}", problem) or re.findall(f"(?i){base}", problem)
    if not mentions:
        return None
    after_the_word_base, name = mentions[-1]
    return (after_the_word_base or name).lower()


def asked_variable(problem: str) -> str | None:
    """The x of "solve for x"."""
    found = re.search(r"(?i:solve for|find|value of|what is) \$?([a-zA-Z])\$?[.?]", question_of(problem))
    return found[1] if found else None


def asks_for(expression: str, problem: str) -> bool:
    """Whether the problem asks for this very expression, as "find 2a + b" does for 2a+b."""
    wording = rf"(?i:find|compute|evaluate|determine|whatis|valueof)\$*{re.escape(expression)}[$.?]"
    return bool(re.search(wording, "".join(problem.split())))
