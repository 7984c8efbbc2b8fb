"""Runs the stages, and leaves gpu-check.tar.gz with its summary.md beside it. Without a GPU it rehearses them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.gpu_check.stages import ROOT, UNPACKED, WHEELS, stages
from benchmarks.gpu_check.summary import summary

OUTCOMES = {0: "passed", 124: "ran out of time", 137: "ran out of time"}  # by the exit status of `timeout`


def environment():
    """The checkout and any wheels that came along go before what is installed."""
    paths = [ROOT, ROOT / "envs", ROOT / "trainer"]
    wheels = sorted(WHEELS.glob("*.whl"))
    if wheels:
        if not UNPACKED.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
            subprocess.run([*install, "--target", UNPACKED, *wheels], check=True)
        paths.append(UNPACKED)
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}


def run(stage, folder, variables):
    """Run one stage into its log, and return its outcome and its seconds."""
    began = time.monotonic()
    limited = ["timeout", "--signal=INT", "--kill-after=5", str(stage.seconds)]  # pytest then prints its failures
    with (folder / f"{stage.name}.log").open("w") as log:
        done = subprocess.run([*limited, *stage.command], cwd=ROOT, env=variables, stdout=log, stderr=log)
    return OUTCOMES.get(done.returncode, "failed"), time.monotonic() - began


def earlier_outcomes(folder, results):
    """Take up the archive that is there, so that stages may run in several calls."""
    if not (results / "gpu-check.tar.gz").exists():
        return {}
    shutil.unpack_archive(results / "gpu-check.tar.gz", folder.parent, filter="data")
    return json.loads((folder / "stages.json").read_bytes())["outcomes"]


def save(folder, outcomes, results):
    """After each stage, so that a machine that is taken away costs only the one in progress."""
    for log in folder.glob("*.log"):
        text = log.read_text(errors="replace")
        without_paths = text.replace(str(ROOT), ".").replace(str(Path.home()), "~")
        log.write_text(without_paths)
    (folder / "stages.json").write_text(json.dumps({"format_version": 1, "outcomes": outcomes}))
    for place in (folder, results):
        (place / "summary.md").write_text(summary(folder, outcomes))
    shutil.make_archive(results / "gpu-check", "gztar", folder.parent, folder.name)


def main(scratch):
    """Return whether every stage that was asked for passed."""
    folder = scratch / "gpu-check"
    folder.mkdir()
    known = {stage.name: stage for stage in stages(folder)}
    parser = ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("results", type=Path, help="the folder for the archive")
    parser.add_argument("--only", nargs="+", choices=known, default=known, help="the stages to run")
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    variables = environment()
    outcomes = earlier_outcomes(folder, given.results)
    for name in given.only:
        outcome, seconds = run(known[name], folder, variables)
        outcomes[name] = outcome, seconds
        print(f"{name}: {outcome} after {seconds:.0f} s", flush=True)
        save(folder, outcomes, given.results)
    print(f"\n{summary(folder, outcomes)}\nThe logs and tables are in {given.results / 'gpu-check.tar.gz'}")
    return all(outcomes[name][0] == "passed" for name in given.only)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(Path(temporary)) else 1)
