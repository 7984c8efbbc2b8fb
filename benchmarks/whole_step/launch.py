"""Measures one trainer's step, in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

import torch

from benchmarks.whole_step.work import GROUP, REPLY_TOKENS
from tests.support.cases import ROOT

THREADS = torch.get_num_threads()


def step(side, work, *flags):
    """Return the figures of `ours` or `peer`, after checking that it did the whole work."""
    command = [sys.executable, "-m", f"benchmarks.whole_step.{side}", json.dumps(asdict(work)), *flags]
    variables = {
        "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in (".", "envs", "trainer")),
        "OMP_NUM_THREADS": str(THREADS),
        "CUDA_VISIBLE_DEVICES": "",
        "TRL_EXPERIMENTAL_SILENCE": "1",
    }
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    row = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"step s"')))
    assert row["sampled tokens"] == work.tasks * GROUP * work.turns * REPLY_TOKENS
    assert row["updates"] == work.updates
    return row
