"""Groups of runs at one step, as text."""

from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from arl_trainer.core.errors import UsageError
from arl_trainer.core.tables import text_table
from arl_trainer.core.terminal import printable
from arl_trainer.reports.charts import is_share
from arl_trainer.reports.groups import Group, differing_keys, seed_of
from arl_trainer.reports.intervals import LEVEL, welch_interval
from arl_trainer.reports.logs import RunLog, spelled

ENOUGH_SEEDS = 3  # two that happen to agree make a narrow interval


def common_step(runs: Sequence[RunLog], metric: str, wanted: int | None, notes: list[str]) -> int:
    """The step asked for, or the last at which every run has the metric."""
    curves = [run.curve(metric) for run in runs]
    shared = sorted(set(curves[0]).intersection(*curves))
    if not shared:
        raise UsageError(f"There is no step at which every run has {metric}. Pass another --metric, or fewer runs.")
    if wanted is not None:
        if wanted not in shared:
            lacking = next(run for run, curve in zip(runs, curves, strict=True) if wanted not in curve)
            nearest = min(shared, key=lambda step: abs(step - wanted))
            raise UsageError(f"{lacking.path} has no {metric} at step {wanted}. Every run has it at step {nearest}.")
        return wanted
    ends = [max(curve) for curve in curves]
    if shared[-1] < min(ends):
        notes.append(f"After step {shared[-1]}, the runs have {metric} at different steps. Try --metric train/success.")
    elif shared[-1] < max(ends):
        shortest = runs[ends.index(min(ends))].path
        notes.append(f"{shortest} has {metric} only up to step {min(ends)}. Others reach step {max(ends)}.")
        notes.append("To compare each run where it ends, as for equal budgets, pass --step last.")
    return shared[-1]


def describe(groups: Sequence[Group], metric: str, step: int | None) -> Iterator[str]:
    """With no step, each run is taken at its own last."""
    keys = differing_keys(groups)
    steps = {run: max(run.curve(metric)) if step is None else step for group in groups for run in group.runs}
    values = {group: [run.curve(metric)[steps[run]] for run in group.runs] for group in groups}
    yield printable(f"{metric} at each run's last step\n" if step is None else f"{metric} at step {step}\n")
    rows = [["group", *keys, "seeds", "mean", "std"]]
    for group, own in values.items():
        spread = _figure(stdev(own), metric) if len(own) > 1 else "-"
        settings = [spelled(group.settings.get(key)) for key in keys]
        rows.append([group.name, *settings, str(len(own)), _figure(fmean(own), metric), spread])
    yield _table(rows, numbers=range(len(keys) + 1, len(keys) + 4))

    rows = [["group", "seed", metric, "step", "episodes played", "run", "guard"]]
    for group, own in values.items():
        for run, value in zip(group.runs, own, strict=True):
            figures = _figure(value, metric), str(steps[run]), f"{run.episodes_played()[steps[run]]:,.0f}"
            rows.append([group.name, str(seed_of(run)), *figures, str(run.path), _collapses(run)])
    yield _table(rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows], numbers=range(1, 5))

    baseline, *others = groups
    if not others:
        yield "There is one group, so there is no difference to test."
        return
    rows = [["difference", "mean", f"{LEVEL:.0%} interval", "verdict"]]
    for group in others:
        interval = welch_interval(values[group], values[baseline])
        bounds = "-" if interval is None else " to ".join(_figure(bound, metric, "+") for bound in interval)
        difference = _figure(fmean(values[group]) - fmean(values[baseline]), metric, "+")
        rows.append([f"{group.name} - {baseline.name}", difference, bounds, _verdict(group, baseline, interval)])
    yield _table(rows, numbers=range(1, 3))
    if step == 0:
        yield "Step 0 is before RL, so this says nothing about training."
    if tests := [key for key in keys if key.startswith(("eval.", "env.")) and metric.startswith("eval/")]:
        yield printable(f"The groups may not face the same test, since they differ in {', '.join(tests)}.")
    if len(others) > 1:
        yield f"The intervals are not corrected for making {len(others)} comparisons."


def _verdict(group: Group, baseline: Group, interval: tuple[float, float] | None) -> str:
    if min(len(group.runs), len(baseline.runs)) < ENOUGH_SEEDS:
        return f"too few seeds to tell: run at least {ENOUGH_SEEDS} of each"
    if interval is None:
        return "cannot tell: the seeds show no spread to judge it by"
    if interval[0] <= 0 <= interval[1]:
        return "no difference, or too few seeds to tell"
    return f"{group.name} is {'higher' if interval[0] > 0 else 'lower'}"


def _collapses(run: RunLog) -> str:
    found = [f"{finding.kind} at {finding.step}" for finding in run.findings if finding.is_collapse]
    return found[0] + f", and {len(found) - 1} more" * (len(found) > 1) if found else ""


def _figure(value: float, metric: str, sign: str = "") -> str:
    return format(value, f"{sign}.1%" if is_share(metric) else f"{sign},.0f" if abs(value) >= 1e3 else f"{sign}.4g")


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _table(rows: list[list[str]], numbers: range) -> str:
    escaped = [[one_line(cell) for cell in row] for row in rows]
    return text_table(escaped, right_aligned=numbers) + "\n"
