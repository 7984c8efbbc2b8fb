"""Instances and their splits."""

import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from arl_envs.errors import SetupError, require
from arl_envs.splits import SPLITS, WHOLE
from arl_envs.tables import Row, held_out, read_table, tables_in


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance:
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
def _load(file: Path, version: int, split: str) -> tuple[Instance, ...]:
    instances = [_instance(row, file.parent) for row in read_table(file)]
    if split == WHOLE:
        return tuple(instances)
    test = held_out((instance.name for instance in instances), file)
    return tuple(instance for instance in instances if (instance.name in test) == (split == "test"))


def _instance(row: Row, folder: Path) -> Instance:
    def shaped(column: str, pattern: str, wanted: str) -> str:
        if not re.fullmatch(pattern, value := row.text(column).strip()):
            raise row.error(f"{column} is {value!r}, but must be {wanted}.")
        return value

    if "sdist" in row.cells:
        sdist = shaped("sdist", r"\w[\w.-]*==[\w.!+]+", "a release, such as moto==5.0.2")
        digest = shaped("sdist_sha256", "[0-9a-fA-F]{64}", "64 hexadecimal digits")
    else:
        sdist, digest = "", shaped("base_commit", "[0-9a-fA-F]{40}", "a full commit id")
    tests = (*row.items("fail_to_pass"), *row.items("pass_to_pass"))
    if not row.items("fail_to_pass") or not all(isinstance(test, str) for test in tests):
        raise row.error("FAIL_TO_PASS and PASS_TO_PASS must list pytest ids, and the first needs at least one.")
    requirements = folder / row.text("requirements", "requirements.txt")
    if not requirements.is_file():
        raise row.error(f"{requirements} is missing. List in it pytest and the packages that the tests import.")
    return Instance(
        name=row.text("instance_id"),
        repo=shaped("repo", r"[\w.-]+/[\w.-]+", "a GitHub repository, such as getmoto/moto"),
        statement=row.text("problem_statement"),
        patch=row.text("patch", ""),
        test_patch=row.text("test_patch"),
        tests=tests,
        to_fix=tuple(row.items("fail_to_pass")),
        sdist=sdist,
        digest=digest.lower(),
        requirements=requirements,
        python=row.text("python", sys.executable),
    )
