"""`arl report`."""

import re
import sys
from argparse import ArgumentParser
from pathlib import Path

from arl_trainer.core.errors import UsageError
from arl_trainer.core.terminal import printable
from arl_trainer.reports.logs import EpisodeFile, RunLog
from arl_trainer.reports.output import write_output
from arl_trainer.reports.report import render


def main(arguments: list[str]) -> None:
    description = "Write a run's curves, findings, timing, episodes and config as one web page. The run may be live."
    parser = ArgumentParser("arl report", description=description, allow_abbrev=False)
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--out", metavar="FILE.html", help="where to write it. By default report.html in the folder")
    parser.add_argument("--steps", metavar="FIRST-LAST", help="take episodes only from these steps, or from one step")
    given = parser.parse_args(arguments)
    run = RunLog.read(given.run)
    out = Path(given.out).expanduser() if given.out else run.path / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out is {out}, but must name a file that ends in .html.")
    files = run.episode_files()
    if given.steps is not None:
        files = _within(files, given.steps)
    write_output(out, render(run, files))
    for note in dict.fromkeys(run.notes):
        print(printable(f"warning: {note}"), file=sys.stderr)
    print(printable(f"The report is in {out}"))


def _within(files: list[EpisodeFile], steps: str) -> list[EpisodeFile]:
    """The files of the steps that --steps names."""
    span = re.fullmatch(r"(?P<first>[0-9]{1,30})(?:-(?P<last>[0-9]{1,30}))?", steps)
    if span is None:
        raise UsageError(f"--steps is {steps!r}. Write one step or a range, such as 120 or 100-140.")
    first = int(span["first"])
    last = int(span["last"] or first)
    chosen = [file for file in files if first <= file.step <= last]
    if not chosen:
        held = f"those of steps {files[0].step} to {files[-1].step}" if files else "none yet"
        raise UsageError(f"--steps {steps} holds no episodes. The run has {held}.")
    return chosen
