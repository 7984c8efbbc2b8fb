"""Runs each instance's tests once before and once after its own patch, and keeps the result in the cache."""

import hashlib
import json
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from arl_envs.swegym.instances import Instance
from arl_envs.swegym.prepare import Prepared
from arl_envs.swegym.verdict import Baseline, Observed, baseline_of
from arl_envs.swegym.workspace import GRADING_SECONDS, Workspace

# A result holds only for the code that made it.
_GRADER = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("inside", "witness", "verdict"))


class _DoesNotApply(Exception):
    pass


def checked(instance: Instance, prepared: Prepared, kind: str, cache: Path) -> Baseline:
    inputs = (
        prepared.tree.name,
        prepared.venv.name,
        instance.patch,
        instance.test_patch,
        instance.tests,
        instance.to_fix,
    )
    file = cache / f"check-{hashlib.sha256(_GRADER + ascii((kind, inputs)).encode()).hexdigest()[:32]}.json"
    with FileLock(file.with_suffix(".lock")):  # so that every worker gets the same result
        try:
            return Baseline(**json.loads(file.read_bytes()))
        except (FileNotFoundError, ValueError):  # the second is what a killed check leaves
            baseline = _check(instance, prepared, kind)
        if baseline.fault:  # a busy host may have caused it
            baseline = replace(baseline, fault=f"{baseline.fault}. To check it again, delete {file}")
        file.write_text(json.dumps(asdict(baseline)))
    return baseline


def _check(instance: Instance, prepared: Prepared, kind: str) -> Baseline:
    def run(column: str) -> Observed:
        """The hidden tests replace a change to them, so applying those leaves the tree untouched."""
        with closing(Workspace(kind, prepared, GRADING_SECONDS)) as workspace:
            applied, complaint = workspace.tool("apply", patch=getattr(instance, column))
            if not applied:
                raise _DoesNotApply(f"its {column} does not apply: {complaint.splitlines()[-1]}")
            return workspace.run_tests(instance)

    try:
        before = run("test_patch")
        after = run("patch") if instance.patch else None
    except _DoesNotApply as error:
        return Baseline(fault=str(error))
    return baseline_of(before, after, instance.to_fix, instance.tests)
