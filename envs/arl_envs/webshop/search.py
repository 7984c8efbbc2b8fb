"""BM25 search that ranks as the original's Lucene index does."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

# BM25's parameters.
K1 = 0.9
B = 0.4
# Lucene stores a document's length exactly up to a limit, and of the rest only the highest bits.
EXACT_LENGTH = 24
LENGTH_BITS = 4
STOP_WORDS = frozenset(
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these they "  # noqa: SIM905
    "this to was will with".split()
)
# Unicode's word rules in short: 3.5, 1,000, a.b and don't stay whole, and an ideograph or an emoji stands alone.
ALONE = "\u3040-\u309f\u4e00-\u9fff"
EMOJI = (
    "©®‼⁉™↔-↙↩↪⌚⌛⏩-⏳▪▫▶◀◻-◾☀-★☇-☒☔-⚅⚐-✅✈-✒✔✖✝✡✨✳✴❄❇❌❎❓-❕❗❣-❧➕-➗➡➰➿⬅-⬇⬛⬜⭐⭕"
    "\U0001f000-\U0001f3fa\U0001f400-\U0001faff"
)
LETTER = rf"[^\W\d_{ALONE}]"
RUN = rf"[^\W{ALONE}²³¹¼-¾①-⓿❶-➓]+"
JOINER = rf"(?:(?<={LETTER})[.:'’‘·](?={LETTER})|(?<=\d)[.,;'’‘，；](?=\d))"
WORD = re.compile(rf"{RUN}(?:{JOINER}{RUN})*|[{ALONE}{EMOJI}]")


def terms(text: str) -> list[str]:
    """Tokenize as Lucene's English analyzer does."""
    found = []
    for word in WORD.findall(text.lower()):
        if word.endswith(("'s", "’s")):
            word = word[:-2]
        if word not in STOP_WORDS:
            found.append(stem(word))
    return found


@functools.lru_cache(2**16)
def stem(word: str) -> str:
    """Porter's stem, with the three changes that his own program and Lucene make to the published algorithm."""
    import Stemmer

    if len(word) <= 2:
        return word
    porter = Stemmer.Stemmer("porter", 0).stemWord  # a new one, since it is not thread-safe
    root = porter(word)
    ending = re.match(r"(?>.*?[aeiouy][^aeiou]).*(bli|logi)$", root)
    if ending is None:
        return root
    if ending[1] == "bli":
        return porter(root.removesuffix("i") + "e")
    return root.removesuffix("i")


def build_index(documents: Iterable[str], folder: Path) -> None:
    import bm25s

    vocabulary: dict[str, int] = {}
    corpus = []
    for text in documents:
        corpus.append([vocabulary.setdefault(term, len(vocabulary)) for term in terms(text)])
    index = bm25s.BM25(k1=K1, b=B, method="lucene")
    index.index((corpus, vocabulary), create_empty_token=False, show_progress=False)
    _round_lengths(index.scores, np.array([len(document) for document in corpus]))
    index.save(folder, show_progress=False)


def _round_lengths(matrix: dict[str, np.ndarray], lengths: np.ndarray) -> None:
    """Rescore with the lengths that Lucene would store, since their rounding reorders close hits.

    A score is idf / (1 + norm / tf), so a new norm only scales idf / score - 1.
    """
    excess = lengths - EXACT_LENGTH
    _, bit_length = np.frexp(np.maximum(excess, 0))
    lost_bits = np.maximum(bit_length - LENGTH_BITS, 0)
    rounded = EXACT_LENGTH + ((excess >> lost_bits) << lost_bits)

    exact_norm = 1 - B + B * lengths / lengths.mean()
    rounded_norm = 1 - B + B * rounded / lengths.mean()
    scale = (rounded_norm / exact_norm).astype(np.float32)  # for each document

    frequency = np.diff(matrix["indptr"])  # for each term, the documents that hold it
    term_idf = np.log1p((len(lengths) - frequency + 0.5) / (frequency + 0.5)).astype(np.float32)
    idf = np.repeat(term_idf, frequency)  # for each stored score
    matrix["data"] = idf / (1 + scale[matrix["indices"]] * (idf / matrix["data"] - 1))


class Index:
    """Searches the folder that `build_index` wrote."""

    def __init__(self, folder: Path, asins: np.ndarray) -> None:
        import bm25s

        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        self._asins = asins

    def search(self, query: str, limit: int) -> tuple[int, ...]:
        """The numbers of the best products, with ties in the order of their ASINs."""
        term_ids = self._index.get_tokens_ids(terms(query))
        if not term_ids:
            return ()
        scores = self._index.get_scores(term_ids)
        hits = np.flatnonzero(scores)
        if len(hits) > limit:  # so that only the best are sorted
            lowest_kept_score = np.partition(scores[hits], -limit)[-limit]
            hits = hits[scores[hits] >= lowest_kept_score]
        order = np.lexsort((self._asins[hits], -scores[hits]))  # the last key sorts first
        return tuple(hits[order[:limit]].tolist())
