"""Brings the many ways to write an answer into one form of LaTeX, and splits it at its top level."""

import re
import unicodedata
from typing import NamedTuple

# These stand for \text{...} around words.
OPEN_TEXT = "«"
CLOSE_TEXT = "»"

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"∪": r"\cup ", "∈": "=", "√": r"\sqrt ", "⁄": "/", "~": " ", OPEN_TEXT: "", CLOSE_TEXT: ""}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_REWRITES = (  # applied in this order
    (r"(?<=\d)(,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # marks between thousands
    # Delimiters, sizes and spacing.
    (r"(?<!\\)\$|\\[()\[\]]|\\(left|right|[bB]igg?[lr]?)(?![a-z])\.?|\\displaystyle|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
    # One spelling for each symbol.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\^\s*(\\circ|\{\s*\\circ\s*\})|\\degree", "°"),
    (r"\\%", "%"),
    (r"\\(leqslant|leq|le)(?![a-z])|<=", "≤"),
    (r"\\(geqslant|geq|ge)(?![a-z])|>=", "≥"),
    (r"\\neq?(?![a-z])|!=(?!\s*\d)", "≠"),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\approx", "≈"),
    (r"\\in(?![a-z])", "="),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\mathbb\s*\{?R\}?", r"(-\\infty,\\infty)"),
    (r"[(\[]\s*\\begin\{array\}\{\w+\}(.*)\\end\{array\}\s*[)\]]", r"\\begin{matrix}\1\\end{matrix}"),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset"),
    # What Python and SymPy print.
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])", r"\\\1 "),
    (r"(?<![\\a-zA-Z])(oo|inf|infinity)(?![a-zA-Z])", r"\\infty "),
    (r"\\?sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\*\*", "^"),
    (r"\^\s*\(([^()]*)\)", r"^{\1}"),
    (r"(\^|\\sqrt )\s*(-?\d+(?:\.\d+)?)", r"\1{\2}"),
    (r"(?<![\w.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
    (r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]\+?(-?)0*(\d+)(?![\w.])", r"\1\\times10^{\2\3}"),  # 1e-05
    (r"\s+", " "),
    # The braces that \frac12 leaves out.
    (r"\\frac ?(\\[a-z]+|\w)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}) ?(\\pi|\w)", r"\1{\2}"),
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname|boldsymbol)\s*\{([^{}]*)\}")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?![\d,])")
_TOKEN = re.compile(r"\\begin|\\end|\\[a-zA-Z]+|\\.|.", re.DOTALL)
_BRACKETS = ("(", "[", "{", r"\{")
_OPENINGS = (*_BRACKETS, r"\begin")
_CLOSINGS = (")", "]", "}", r"\}", r"\end")


class Bracketed(NamedTuple):
    opening: str
    content: str
    closing: str


def normalized(answer: str) -> str:
    text = _unicode_to_latex(answer)
    text = _TEXT.sub(_mark_words, text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r",? (or|and) |;", ", ", text)
    text = text.strip().removesuffix(".").strip()
    return _without_thousands_marks(text)


def squeezed(text: str) -> str:
    """Without the spaces that mean nothing, which is all but those between two digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def unmarked(text: str) -> str:
    """Without the marks around words."""
    return text.replace(OPEN_TEXT, " ").replace(CLOSE_TEXT, " ").strip()


def split(text: str, *separators: str) -> list[str]:
    """Split at the separators that stand outside all brackets."""
    parts, _ = split_with_separators(text, *separators)
    return parts


def split_with_separators(text: str, *separators: str) -> tuple[list[str], list[str]]:
    """The parts that `split` gives, and the separator that stood between each two."""
    parts = [""]
    found = []
    depth = 0
    for token in _TOKEN.findall(text):
        depth += _depth_change(token)
        if depth == 0 and token in separators:
            found.append(token)
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts], found


def enclosed(text: str) -> Bracketed | None:
    """The pair of brackets that holds the whole text, if one does. They may differ, as in (1,2]."""
    tokens = _TOKEN.findall(text)
    if len(tokens) < 2 or tokens[0] not in _BRACKETS or tokens[-1] not in _CLOSINGS:
        return None
    depth = 0
    for token in tokens[:-1]:
        depth += _depth_change(token)
        if depth == 0:
            return None
    return Bracketed(tokens[0], "".join(tokens[1:-1]).strip(), tokens[-1])


def _depth_change(token: str) -> int:
    if token in _OPENINGS:
        return 1
    if token in _CLOSINGS:
        return -1
    return 0


def _unicode_to_latex(text: str) -> str:
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: "^{" + match[0].translate(_SUPERSCRIPTS) + "}", text)
    text = re.sub("[₀-₉]+", lambda match: "_{" + match[0].translate(_SUBSCRIPTS) + "}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)  # or 1½ would become 11/2
    text = unicodedata.normalize("NFKC", text.replace("º", "°"))
    text = text.translate(_SYMBOLS)
    return re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # the digits of other scripts


def _mark_words(match: re.Match[str]) -> str:
    r"""Unwrap a command such as \text{...}, and mark its content if that is words rather than mathematics."""
    content = match[1].strip().strip("~").strip()
    is_vector = len(content) == 1 and match[0].startswith((r"\mathbf", r"\boldsymbol"))
    is_conjunction_or_constant = content in ("or", "and", "e", "i")
    looks_like_words = re.fullmatch(r"[^\W\d][^\d,()\\]*", content)
    if looks_like_words and not is_conjunction_or_constant and not is_vector:
        return f"{OPEN_TEXT}{content}{CLOSE_TEXT}"
    return f" {content} "


def _without_thousands_marks(text: str) -> str:
    """Between brackets, or beside other commas, 1,000 is two numbers and stays as it is."""
    joined = _THOUSANDS.sub(lambda number: number[0].replace(number[1], ""), text)
    has_other_commas = "," in joined
    is_bracketed_list = "," in text and text.startswith(("(", "[", r"\{"))
    return text if has_other_commas or is_bracketed_list else joined
