"""Validates an instance: runs its tests before and after its own patch, and keeps the result in the cache."""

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
_GRADER_SOURCE = b"".join(
    Path(__file__).with_name(name).read_bytes() for name in ("inside.py", "witness.py", "verdict.py")
)


class _DoesNotApply(Exception):
    pass


def load_baseline(instance: Instance, prepared: Prepared, sandbox: str, cache: Path) -> Baseline:
    """The instance's baseline, from the cache if it has been measured before."""
    inputs = (
        prepared.tree.name,
        prepared.venv.name,
        instance.patch,
        instance.test_patch,
        instance.tests,
        instance.to_fix,
    )
    key = hashlib.sha256(_GRADER_SOURCE + ascii((sandbox, inputs)).encode()).hexdigest()
    file = cache / f"check-{key[:32]}.json"
    with FileLock(file.with_suffix(".lock")):  # so that every worker gets the same result
        try:
            return Baseline(**json.loads(file.read_bytes()))
        except (FileNotFoundError, ValueError):  # the second is what a killed check leaves
            baseline = _measure_baseline(instance, prepared, sandbox)
        if baseline.fault:  # a busy host may have caused it
            baseline = replace(baseline, fault=f"{baseline.fault}. To check it again, delete {file}")
        file.write_text(json.dumps(asdict(baseline)))
    return baseline


def _measure_baseline(instance: Instance, prepared: Prepared, sandbox: str) -> Baseline:
    def run_tests_with(patch: str, column: str) -> Observed:
        with closing(Workspace(sandbox, prepared, GRADING_SECONDS)) as workspace:
            applied, complaint = workspace.tool("apply", patch=patch)
            if not applied:
                raise _DoesNotApply(f"its {column} does not apply: {complaint.splitlines()[-1]}")
            return workspace.run_tests(instance)

    try:
        # Changes to tests are discarded, so this shows that the test patch applies, and then tests the untouched tree.
        before = run_tests_with(instance.test_patch, "test_patch")
        after = run_tests_with(instance.patch, "patch") if instance.patch else None
    except _DoesNotApply as error:
        return Baseline(fault=str(error))
    return baseline_of(before, after, instance.to_fix, instance.tests)
