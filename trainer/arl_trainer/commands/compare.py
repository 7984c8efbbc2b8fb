"""`arl compare`."""

import re
from argparse import ArgumentParser
from pathlib import Path

from arl_trainer.core.errors import UsageError, suggest
from arl_trainer.core.terminal import printable
from arl_trainer.reports.logs import RunLog
from arl_trainer.reports.output import write_output

FORMATS = (".png", ".svg", ".pdf")


def main(arguments: list[str]) -> None:
    description = "Group runs that differ only by seed, and compare each group with the first. The runs may be live."
    parser = ArgumentParser("arl compare", description=description, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument("--metric", help="a key of metrics.jsonl. By default eval/success, or else eval/return")
    parser.add_argument("--step", help="a step, or last for each run's own. By default the last that all runs have")
    parser.add_argument("--out", default="compare.png", metavar="FILE", help="the plots. By default compare.png")
    given = parser.parse_intermixed_args(arguments)
    out = Path(given.out).expanduser()
    if out.suffix.lower() not in FORMATS:
        raise UsageError(f"--out is {out}, but must name a file that ends in one of {', '.join(FORMATS)}.")
    if given.step not in (None, "last") and not re.fullmatch(r"\d{1,10}", given.step):
        raise UsageError(f"--step is {given.step!r}, but must be a step's number, or last.")
    runs = [RunLog.read(folder) for folder in given.runs]
    metric = given.metric or _default_metric(runs)
    runs, notes = _with_metric(runs, metric)

    from arl_trainer.reports.comparison import common_step, describe
    from arl_trainer.reports.groups import group_runs
    from arl_trainer.reports.plots import comparison_figure, encoded

    groups = group_runs(runs, notes)
    step = None
    if given.step != "last":
        wanted = None if given.step is None else int(given.step)
        compared = [run for group in groups for run in group.runs]
        step = common_step(compared, metric, wanted, notes)
    print(*describe(groups, metric, step), *map(printable, notes), sep="\n")
    figure = comparison_figure(groups, metric, step)
    file_format = out.suffix.lower().removeprefix(".")
    write_output(out, encoded(figure, file_format))
    print(printable(f"The plots are in {out}"))


def _default_metric(runs: list[RunLog]) -> str:
    if any(run.score == "return" for run in runs):
        return "eval/return"
    return "eval/success"


def _with_metric(runs: list[RunLog], metric: str) -> tuple[list[RunLog], list[str]]:
    """The runs that have the metric, and notes on the rest."""
    kept = [run for run in runs if run.curve(metric)]
    if not kept:
        known = _logged_metrics(runs)
        hint = suggest(metric, known) if known else "Wait for a step to finish."
        raise UsageError(f"No run has {metric}. {hint}")
    notes = [note for run in runs for note in run.notes]
    notes += [f"{run.path} is left out: it has no {metric}." for run in runs if run not in kept]
    return kept, notes


def _logged_metrics(runs: list[RunLog]) -> list[str]:
    names: set[str] = set()
    for run in runs:
        for row in run.metrics.values():
            names.update(name for name, value in row.items() if value is not None)
    return sorted(names)
