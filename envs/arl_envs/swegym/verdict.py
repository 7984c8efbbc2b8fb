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


def parse_report(output: str, key: str, control: str) -> Observed:
    """Read witness.py's output. `control` is the name of the added test that must fail."""
    events = _events(output, key)
    raised_an_error = events["raised"] - events["skipped"] - events["xfailed"]
    did_not_pass = events["failed"] | events["skipped"] | events["xfailed"]
    if any(control in test for test in events["passed"]):
        control_outcome = "passed"
    elif any(control in test for test in did_not_pass):
        control_outcome = "failed"
    else:
        control_outcome = "absent"
    return Observed(
        passed=frozenset(events["passed"] - events["failed"] - raised_an_error),
        xfailed=frozenset(events["xfailed"] - events["failed"]),
        changes=frozenset(change for change in events["changed"] if control not in change),
        control=control_outcome,
        cut_short="" if events["finished"] else "the tests did not run to their end",
    )


def _events(output: str, key: str) -> defaultdict[str, set[str]]:
    """The subjects of each kind of event. Only lines that start with the run's key count."""
    events = defaultdict(set)
    for event, quoted in re.findall(rf'^{key} (\w+) ("(?:[^"\\]|\\.)*")$', output, re.MULTILINE):
        subject = json.loads(quoted)
        events[event].add(subject)
        if event != "changed":  # SWE-Gym's lists cut an id at its first space
            events[event].add(subject.partition(" ")[0])
    return events


def baseline_of(before: Observed, after: Observed | None, to_fix: Sequence[str], tests: Sequence[str]) -> Baseline:
    """Compare the runs before and after the instance's own patch. `after` is None for an instance that has none."""
    reference = after or before
    # SWE-Gym's lists count an expected failure as a pass. Code under test can call pytest.xfail, so it must be known.
    xfails_without_a_fix = before.xfailed & set(to_fix)
    may_xfail = (reference.xfailed & set(tests)) - xfails_without_a_fix
    really_to_fix = [test for test in to_fix if test not in before.passed]
    still_failing = []
    if after:
        still_failing = [test for test in tests if test not in after.passed and test not in may_xfail]

    fault = ""
    if not really_to_fix:
        fault = "its FAIL_TO_PASS tests pass without a fix"
    elif reference.cut_short:
        where = "with its own patch" if after else "on the untouched tree"
        fault = f"{where}, {reference.cut_short}"
    elif still_failing:
        fault = f"with its own patch, {len(still_failing)} listed test(s) do not pass, such as {still_failing[0]}"
    return Baseline(
        fault=fault,
        to_fix=really_to_fix,
        may_xfail=sorted(may_xfail),
        changes=sorted(before.changes | reference.changes),
        has_control=reference.control == "failed",
    )


def judge(run: Observed, baseline: Baseline, tests: set[str]) -> tuple[set[str], str]:
    """The tests that pass, and why none does if the run is not to be trusted."""
    if run.cut_short:
        return set(), run.cut_short
    allowed_xfails = run.xfailed & set(baseline.may_xfail)
    passing = tests & (run.passed | allowed_xfails)
    control_vanished = baseline.has_control and run.control == "absent" and passing == tests
    if run.control == "passed" or control_vanished:
        return set(), "a test that cannot pass did not fail"
    new_changes = run.changes - set(baseline.changes)
    if new_changes:
        return set(), f"the code under test changed how the tests run: {min(new_changes)}"
    return passing, ""


def partial_credit(passing: set[str], baseline: Baseline, tests: set[str]) -> float:
    """The tests that were fixed, less those that were broken, as a share of those to fix. It is at least 0."""
    to_fix = set(baseline.to_fix)
    fixed = to_fix & passing
    broken = tests - to_fix - passing
    return max(0, len(fixed) - len(broken)) / len(to_fix)
