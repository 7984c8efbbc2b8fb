"""Compares groups of runs at one step, as the text that `arl compare` prints."""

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

    last_shared = shared[-1]
    ends = [max(curve) for curve in curves]
    if last_shared < min(ends):
        notes.append(
            f"After step {last_shared}, the runs have {metric} at different steps. Try --metric train/success."
        )
    elif last_shared < max(ends):
        shortest = runs[ends.index(min(ends))].path
        notes.append(f"{shortest} has {metric} only up to step {min(ends)}. Others reach step {max(ends)}.")
        notes.append("To compare each run where it ends, as for equal budgets, pass --step last.")
    return last_shared


def describe(groups: Sequence[Group], metric: str, step: int | None) -> Iterator[str]:
    """The comparison's tables and remarks, in order. With no step, each run is taken at its own last."""
    keys = differing_keys(groups)
    values = {group: [_value(run, metric, step) for run in group.runs] for group in groups}
    when = "each run's last step" if step is None else f"step {step}"
    yield printable(f"{metric} at {when}\n")
    yield _groups_table(values, keys, metric)
    yield _runs_table(groups, metric, step)

    comparisons = len(groups) - 1
    if comparisons == 0:
        yield "There is one group, so there is no difference to test."
        return
    yield _differences_table(values, metric)
    if step == 0:
        yield "Step 0 is before RL, so this says nothing about training."
    test_keys = [key for key in keys if key.startswith(("eval.", "env."))]
    if test_keys and metric.startswith("eval/"):
        yield printable(f"The groups may not face the same test, since they differ in {', '.join(test_keys)}.")
    if comparisons > 1:
        yield f"The intervals are not corrected for making {comparisons} comparisons."


def _step_of(run: RunLog, metric: str, step: int | None) -> int:
    return max(run.curve(metric)) if step is None else step


def _value(run: RunLog, metric: str, step: int | None) -> float:
    return run.curve(metric)[_step_of(run, metric, step)]


def _groups_table(values: dict[Group, list[float]], keys: Sequence[str], metric: str) -> str:
    """Each group's own settings, and its mean over seeds."""
    rows = [["group", *keys, "seeds", "mean", "std"]]
    for group, by_seed in values.items():
        settings = [spelled(group.settings.get(key)) for key in keys]
        mean = _figure(fmean(by_seed), metric)
        spread = _figure(stdev(by_seed), metric) if len(by_seed) > 1 else "-"
        rows.append([group.name, *settings, str(len(by_seed)), mean, spread])
    return _table(rows, numbers=range(1 + len(keys), len(rows[0])))


def _runs_table(groups: Sequence[Group], metric: str, step: int | None) -> str:
    rows = [["group", "seed", metric, "step", "episodes played", "run", "guard"]]
    for group in groups:
        for run in group.runs:
            own_step = _step_of(run, metric, step)
            value = _figure(_value(run, metric, step), metric)
            episodes = f"{run.episodes_played()[own_step]:,.0f}"
            rows.append([group.name, str(seed_of(run)), value, str(own_step), episodes, str(run.path), _collapses(run)])
    any_collapsed = any(row[-1] for row in rows[1:])
    if not any_collapsed:
        rows = [row[:-1] for row in rows]
    return _table(rows, numbers=range(1, 5))


def _differences_table(values: dict[Group, list[float]], metric: str) -> str:
    """Each group against the first."""
    baseline, *others = values
    rows = [["difference", "mean", f"{LEVEL:.0%} interval", "verdict"]]
    for group in others:
        difference = _figure(fmean(values[group]) - fmean(values[baseline]), metric, sign="+")
        interval = welch_interval(values[group], values[baseline])
        bounds = "-"
        if interval is not None:
            bounds = " to ".join(_figure(bound, metric, sign="+") for bound in interval)
        rows.append([f"{group.name} - {baseline.name}", difference, bounds, _verdict(group, baseline, interval)])
    return _table(rows, numbers=range(1, 3))


def _verdict(group: Group, baseline: Group, interval: tuple[float, float] | None) -> str:
    if min(len(group.runs), len(baseline.runs)) < ENOUGH_SEEDS:
        return f"too few seeds to tell: run at least {ENOUGH_SEEDS} of each"
    if interval is None:
        return "cannot tell: the seeds show no spread to judge it by"
    low, high = interval
    if low <= 0 <= high:
        return "no difference, or too few seeds to tell"
    return f"{group.name} is {'higher' if low > 0 else 'lower'}"


def _collapses(run: RunLog) -> str:
    """The run's first collapse and a count of the rest, or "" if it had none."""
    collapses = [finding for finding in run.findings if finding.is_collapse]
    if not collapses:
        return ""
    first, *later = collapses
    text = f"{first.kind} at {first.step}"
    return f"{text}, and {len(later)} more" if later else text


def _figure(value: float, metric: str, sign: str = "") -> str:
    if is_share(metric):
        return format(value, f"{sign}.1%")
    if abs(value) >= 1000:
        return format(value, f"{sign},.0f")
    return format(value, f"{sign}.4g")


def one_line(text: str) -> str:
    """Printable text with its newlines and tabs escaped, for a cell or a label."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _table(rows: list[list[str]], numbers: range) -> str:
    escaped = [[one_line(cell) for cell in row] for row in rows]
    return text_table(escaped, right_aligned=numbers) + "\n"
