"""What rounding does to learning: `python -m benchmarks.rounding.learning CLONED_MODEL`.

It trains textworld_small in float32, and adds noise to each turn's log-ratio as a lower precision would.
Finished runs are kept, so the same command resumes.
"""

import contextlib
import json
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import torch

from arl_trainer.cli import main
from arl_trainer.learner.learner import Learner
from arl_trainer.runs.folder import RunFolder

SPREADS = (0.0, 0.0073, 0.024)  # of a turn's log-ratio: none, and about bf16's at 32 tokens and at 4


def with_noise(update, spread, seed):
    """A step's first update has the weights of the old policy, so its ratios stay at exactly 1."""
    source = torch.Generator().manual_seed(seed)

    def noisy(learner, minibatches, inputs, *args, **kwargs):
        old = inputs.old_logprobs.clone()
        for batch in (pack.build() for minibatch in minibatches[1:] for pack in minibatch.packs):
            lengths = batch.cu_seqlens.diff()
            old[batch.places] += spread * torch.randn(len(lengths), generator=source).repeat_interleave(lengths)
        return update(learner, minibatches, replace(inputs, old_logprobs=old), *args, **kwargs)

    return noisy


def run(given, spread, seed):
    """Return the test success, and the mean share of tokens that were clipped."""
    folder = given.folder / f"noise{spread}-seed{seed}"
    result = folder / "eval.json"
    if not result.exists():
        flags = ["--model.name", given.model, "--sft.steps=0", f"--run.steps={given.steps}", f"--run.seed={seed}"]
        noisy = with_noise(Learner.update, spread, seed)
        with patch.object(Learner, "update", noisy), contextlib.redirect_stdout(None):
            main(["train", "textworld_small", *flags, "--run.dir", str(folder), "--eval.episodes=1"])
            main(["eval", str(folder), "--eval.episodes=200", "--json", str(result)])
    clipped = mean(line["clipped"] for line in RunFolder(folder).metrics()[1:])
    return json.loads(result.read_text())["overall"]["success"], clipped


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder `cloned` of a textworld_small run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--folder", type=Path, default=Path("results/rounding"))
    arguments = parser.parse_args()
    for number in arguments.seeds:
        for size in SPREADS:
            success, share = run(arguments, size, number)
            print(f"seed {number}, noise of {size}: test success {success:.1%}, clipped {share:.1%}", flush=True)
