"""Instances and their splits."""

import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from arl_envs.errors import SetupError, require
from arl_envs.splits import SPLITS, WHOLE, held_out
from arl_envs.tables import Row, read_table, tables_in


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance:
    """One row of the data: an issue in a repository, its fix, and the tests that decide."""

    name: str
    repo: str
    statement: str
    patch: str
    test_patch: str
    tests: tuple[str, ...]  # all that must pass
    to_fix: tuple[str, ...]  # those of them that fail before the patch
    sdist: str  # name==version, or empty for the repository
    digest: str  # the sdist's SHA-256, or the commit
    requirements: Path
    python: str


def load(path: Path, split: str) -> tuple[Instance, ...]:
    require(split in (*SPLITS, WHOLE), "split", split, "train or test")
    file = tables_in(path).get("instances") if path.is_dir() else path
    if file is None:
        raise SetupError(f"{path} has no instances.jsonl, .json, .csv or .parquet. Add it, or give the file as data.")
    return _load(file.absolute(), file.stat().st_mtime_ns, split)


@functools.lru_cache(maxsize=16)
def _load(file: Path, _edit_time: int, split: str) -> tuple[Instance, ...]:
    """The time is part of the cache's key, so that the file is read again after an edit."""
    instances = [_instance(row, file.parent) for row in read_table(file)]
    if split == WHOLE:
        return tuple(instances)
    test_names = held_out((instance.name for instance in instances), file)
    if split == "test":
        return tuple(instance for instance in instances if instance.name in test_names)
    return tuple(instance for instance in instances if instance.name not in test_names)


def _matching_cell(row: Row, column: str, pattern: str, wanted: str) -> str:
    value = row.text(column).strip()
    if not re.fullmatch(pattern, value):
        raise row.error(f"{column} is {value!r}, but must be {wanted}.")
    return value


def _instance(row: Row, folder: Path) -> Instance:
    if "sdist" in row.cells:
        sdist = _matching_cell(row, "sdist", r"\w[\w.-]*==[\w.!+]+", "a release, such as moto==5.0.2")
        digest = _matching_cell(row, "sdist_sha256", "[0-9a-fA-F]{64}", "64 hexadecimal digits")
    else:
        sdist = ""
        digest = _matching_cell(row, "base_commit", "[0-9a-fA-F]{40}", "a full commit id")
    to_fix = tuple(row.items("fail_to_pass"))
    tests = (*to_fix, *row.items("pass_to_pass"))
    if not to_fix or not all(isinstance(test, str) for test in tests):
        raise row.error("FAIL_TO_PASS and PASS_TO_PASS must list pytest ids, and the first needs at least one.")
    requirements = folder / row.text("requirements", "requirements.txt")
    if not requirements.is_file():
        raise row.error(f"{requirements} is missing. List in it pytest and the packages that the tests import.")
    return Instance(
        name=row.text("instance_id"),
        repo=_matching_cell(row, "repo", r"[\w.-]+/[\w.-]+", "a GitHub repository, such as getmoto/moto"),
        statement=row.text("problem_statement"),
        patch=row.text("patch", ""),
        test_patch=row.text("test_patch"),
        tests=tests,
        to_fix=to_fix,
        sdist=sdist,
        digest=digest.lower(),
        requirements=requirements,
        python=row.text("python", sys.executable),
    )
