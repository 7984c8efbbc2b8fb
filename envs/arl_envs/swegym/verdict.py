"""Judges a run of the tests on the host, against two runs that no agent had a part in."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    """What witness.py reported."""

    passed: frozenset[str] = frozenset()
    xfailed: frozenset[str] = frozenset()
    changes: frozenset[str] = frozenset()  # to pytest, and to the tests
    control: str = "absent"  # how the test that must fail ended: failed, passed or absent
    cut_short: str = ""  # why the run did not finish


@dataclass(frozen=True, slots=True, kw_only=True)
class Baseline:
    """What an instance's tests do on the untouched tree, and with its own patch."""

    fault: str = ""  # why the instance cannot be used
    to_fix: Sequence[str] = ()  # those of FAIL_TO_PASS that do fail on the untouched tree
    may_xfail: Sequence[str] = ()
    changes: Sequence[str] = ()  # that the repository's own tests and plug-ins make
    has_control: bool = False


def observed(output: str, key: str, control: str) -> Observed:
    """Only lines that start with the run's key count."""
    events = defaultdict(set)
    for event, quoted in re.findall(rf'^{key} (\w+) ("(?:[^"\\]|\\.)*")$', output, re.MULTILINE):
        subject = json.loads(quoted)
        events[event].add(subject)
        if event != "changed":  # SWE-Gym's lists cut an id at its first space
            events[event].add(subject.partition(" ")[0])
    passed = events["passed"] - events["failed"] - (events["raised"] - events["skipped"] - events["xfailed"])
    outcome = "absent"
    if any(control in test for test in events["failed"] | events["skipped"] | events["xfailed"]):
        outcome = "failed"
    if any(control in test for test in events["passed"]):
        outcome = "passed"
    return Observed(
        passed=frozenset(passed),
        xfailed=frozenset(events["xfailed"] - events["failed"]),
        changes=frozenset(change for change in events["changed"] if control not in change),
        control=outcome,
        cut_short="" if events["finished"] else "the tests did not run to their end",
    )


def baseline_of(before: Observed, after: Observed | None, to_fix: Sequence[str], tests: Sequence[str]) -> Baseline:
    """`after` is None for an instance that has no patch."""
    reference = after or before
    # SWE-Gym's lists count an expected failure as a pass. Code under test can call pytest.xfail, so it must be known.
    may_xfail = sorted(reference.xfailed & set(tests) - (before.xfailed & set(to_fix)))
    fault = ""
    if all(test in before.passed for test in to_fix):
        fault = "its FAIL_TO_PASS tests pass without a fix"
    elif reference.cut_short:
        fault = f"{'with its own patch' if after else 'on the untouched tree'}, {reference.cut_short}"
    elif after and (failing := [test for test in tests if test not in after.passed and test not in may_xfail]):
        fault = f"with its own patch, {len(failing)} listed test(s) do not pass, such as {failing[0]}"
    return Baseline(
        fault=fault,
        to_fix=[test for test in to_fix if test not in before.passed],
        may_xfail=may_xfail,
        changes=sorted(before.changes | reference.changes),
        has_control=reference.control == "failed",
    )


def judged(run: Observed, baseline: Baseline, tests: Sequence[str]) -> tuple[set[str], str]:
    """The tests that pass, and why none does if the run is not to be trusted."""
    if run.cut_short:
        return set(), run.cut_short
    passing = set(tests) & (run.passed | (run.xfailed & set(baseline.may_xfail)))
    lost_control = baseline.has_control and run.control == "absent" and passing == set(tests)
    if run.control == "passed" or lost_control:
        return set(), "a test that cannot pass did not fail"
    if changes := sorted(run.changes - set(baseline.changes)):
        return set(), f"the code under test changed how the tests run: {changes[0]}"
    return passing, ""


def gain(passing: set[str], baseline: Baseline, tests: Sequence[str]) -> float:
    """The tests that were fixed, less those that were broken, as a share of those to fix. It is at least 0."""
    to_fix = set(baseline.to_fix)
    broken = set(tests) - to_fix - passing
    return max(0, len(to_fix & passing) - len(broken)) / len(to_fix)
