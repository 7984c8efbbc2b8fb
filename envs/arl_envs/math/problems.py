"""Problems and their splits, from a folder or from one file."""

import functools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from arl_envs.errors import SetupError, require
from arl_envs.splits import SPLITS, WHOLE
from arl_envs.tables import Row, held_out, read_table, tables_in

_NO_ANSWER = "there is no answer, and no solution with a \\boxed{...}. Add one, or remove the row."


@dataclass(frozen=True, slots=True)
class Problem:
    text: str
    answer: str
    solution: str
    subject: str
    level: int  # 0 if it has none

    @property
    def key(self) -> str:
        return " ".join(self.text.split())


def last_box(text: str) -> str | None:
    """What the last \\boxed{...} holds. None if there is no box, or it is left open."""
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    rest, depth = text[openings[-1].end() :], 1
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()]
    return None


def load(path: Path, split: str) -> tuple[Problem, ...]:
    if split == WHOLE and path.is_dir():
        split = "test"
    if not path.is_dir():
        require(split in (*SPLITS, WHOLE), "split", split, "train or test, since the data is one file")
    files = tables_in(path) if path.is_dir() else {"": path}
    if path.is_dir() and split not in files:
        raise SetupError(
            f"{path} has no file for the split {split!r}, such as {split}.jsonl. It has: {', '.join(files) or 'none'}. "
            "To have one file divided into train and test, give that file as the data."
        )
    return _load(tuple((name, file, file.stat().st_mtime_ns) for name, file in files.items()), split)


@functools.lru_cache(maxsize=16)
def _load(versions: tuple[tuple[str, Path, int], ...], split: str) -> tuple[Problem, ...]:
    files = {name: file for name, file, _ in versions}
    if "" in files:
        problems = _read(files[""])
        if split == WHOLE:
            return problems
        test = held_out((problem.key for problem in problems), files[""])
        return tuple(problem for problem in problems if (problem.key in test) == (split == "test"))
    problems = _read(files[split])
    if split != "train":
        return problems
    others = {problem.key for name, file in files.items() if name != "train" for problem in _read(file)}
    kept = tuple(problem for problem in problems if problem.key not in others)
    if not kept:
        raise SetupError(f"Every problem of {files[split]} is also in another split. Give each split its own.")
    if dropped := len(problems) - len(kept):
        warnings.warn(f"{files[split]}: left out {dropped} problems that another split also has.", stacklevel=1)
    return kept


def _read(path: Path) -> tuple[Problem, ...]:
    rows = read_table(path)
    problems = list(map(_problem, rows))
    # MATH itself has a few solutions that end in an empty box, and a fetched file must stay as it is.
    unanswered = [row for row, problem in zip(rows, problems, strict=True) if not problem.answer]
    if len(unanswered) == len(rows):
        raise rows[0].error(_NO_ANSWER)
    for row in unanswered:
        warnings.warn(f"{row.place}: left out, since it has no answer and its solution boxes none.", stacklevel=1)
    return tuple(problem for problem in problems if problem.answer)


def _problem(row: Row) -> Problem:
    text, solution = row.text("problem").strip(), row.text("solution", "").strip()
    given = row.text("answer", "").strip()
    answer = (last_box(given) if "\\boxed" in given else given) or last_box(solution) or ""
    if not answer and not solution:
        raise row.error(_NO_ANSWER)
    if dollars := re.fullmatch(r"\$+([^$]+)\$+", answer):
        answer = dollars[1]
    row.refuse_ambiguous_number("answer")
    level = re.search(r"\d{1,9}", str(row.cells.get("level", "")))  # 3, or "Level 3"
    return Problem(text, answer, solution, row.text("subject", "").strip(), int(level[0]) if level else 0)
