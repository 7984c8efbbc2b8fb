"""Brings the many ways to write an answer into one form of LaTeX, and splits it at its top level."""

import re
import unicodedata

OPEN_TEXT, CLOSE_TEXT = "«", "»"  # stand for \text{...} around words

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"∪": r"\cup ", "∈": "=", "√": r"\sqrt ", "⁄": "/", "~": " ", OPEN_TEXT: "", CLOSE_TEXT: ""}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_REWRITES = (
    (r"(?<=\d)(,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # marks between thousands
    (r"(?<!\\)\$|\\[()\[\]]|\\(left|right|[bB]igg?[lr]?)(?![a-z])\.?|\\displaystyle|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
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
    (r"(?<![\w.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]\+?(-?)0*(\d+)(?![\w.])", r"\1\\times10^{\2\3}"),
    (r"\s+", " "),
    (r"\\frac ?(\\[a-z]+|\w)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}) ?(\\pi|\w)", r"\1{\2}"),
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname|boldsymbol)\s*\{([^{}]*)\}")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?![\d,])")
_TOKEN = re.compile(r"\\begin|\\end|\\[a-zA-Z]+|\\.|.", re.DOTALL)
_DEPTHS = dict.fromkeys(("(", "[", "{", r"\{", r"\begin"), 1) | dict.fromkeys((")", "]", "}", r"\}", r"\end"), -1)


def normalized(answer: str) -> str:
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", answer)
    text = re.sub("[₀-₉]+", lambda match: f"_{{{match[0].translate(_SUBSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)  # or 1½ would become 11/2
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).translate(_SYMBOLS)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = _TEXT.sub(_marked, text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r",? (or|and) |;", ", ", text).strip().removesuffix(".").strip()
    # Between brackets, or beside other commas, 1,000 is two numbers.
    joined = _THOUSANDS.sub(lambda number: number[0].replace(number[1], ""), text)
    is_list = "," in joined or ("," in text and re.match(r"[(\[]|\\\{", text))
    return text if is_list else joined


def squeezed(text: str) -> str:
    """Without the spaces that mean nothing."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def unmarked(text: str) -> str:
    return text.replace(OPEN_TEXT, " ").replace(CLOSE_TEXT, " ").strip()


def split(text: str, *separators: str) -> list[str]:
    """Split outside all brackets. The separators stand at the odd places of the result."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += _DEPTHS.get(token, 0)
        if depth == 0 and token in separators:
            parts += [token, ""]
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def enclosed(text: str) -> tuple[str, str, str] | None:
    """The opening bracket, the content and the closing bracket, if one pair holds the whole text."""
    tokens, depth = _TOKEN.findall(text), 0
    if len(tokens) < 2 or tokens[0] not in ("(", "[", "{", r"\{"):
        return None
    for token in tokens[:-1]:
        depth += _DEPTHS.get(token, 0)
        if depth == 0:
            return None
    return (tokens[0], "".join(tokens[1:-1]).strip(), tokens[-1]) if _DEPTHS.get(tokens[-1]) == -1 else None


def _marked(match: re.Match[str]) -> str:
    content = match[1].strip().strip("~").strip()
    is_vector = len(content) == 1 and match[0].startswith((r"\mathbf", r"\boldsymbol"))
    is_words = re.fullmatch(r"[^\W\d][^\d,()\\]*", content) and content not in ("or", "and", "e", "i") and not is_vector
    return f"{OPEN_TEXT}{content}{CLOSE_TEXT}" if is_words else f" {content} "
