"""Whole steps of `torchrun trainer/main.py` under one learner, in bf16 and in float16.

The model has random weights in the shape of Qwen3-0.6B. It takes the results' folder and the learner.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from arl_trainer.launch.smoke import PeakMemory
from arl_trainer.runs.folder import RunFolder
from benchmarks.gpu_check.stages import ON_GPU
from tests.support.processes import launcher
from tests.support.tiny import save_tiny_model

QWEN3_SMALL = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
REHEARSAL = "--run.steps=2", "--rollout.tasks=1", "--rollout.max_tokens=4", "--env.max_turns=1"
LARGEST_GAP = 0.1  # between the engine's log-probs and the learner's. A wrong mask or weight map is far above it


def train(model, backend, dtype):
    """Return the last step's figures. The first step's hold compilation."""
    flags = ["--model.name", model, "--model.dtype", dtype, "--learner.backend", backend]
    entry = ["trainer/main.py"] if ON_GPU else ["tests/cpu_launch.py"]
    entry += [Path(__file__).with_name("main_job.toml"), *flags, *(() if ON_GPU else REHEARSAL)]
    with tempfile.TemporaryDirectory() as folder, PeakMemory(torch.device("cuda" if ON_GPU else "cpu")) as memory:
        subprocess.run(list(map(str, [sys.executable, *launcher(1), *entry, "--run.dir", folder])), check=True)
        last = RunFolder(Path(folder)).metrics()[-1]
    return {
        "run": f"{backend}, {dtype}",
        "logprob_gap": last["logprob_gap"],
        "noise_clipped": last["noise_clipped"],
        "grad_norm": last["grad_norm"],
        "trained tokens/s": round(last["learner_tokens"] / last["time/update"]),
        "MFU": last.get("mfu"),
        "peak GiB": memory.bytes / 2**30 or None,
    }


if __name__ == "__main__":
    results, learner = Path(sys.argv[1]), sys.argv[2]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny_model(scratch, **QWEN3_SMALL if ON_GPU else {})
        for name in ("bfloat16", "float16"):
            rows.append(train(scratch, learner, name))
            (results / f"main-job-{learner}.json").write_text(json.dumps({"format_version": 1, "rows": rows}))
    for row in rows:
        if None in (row["logprob_gap"], row["grad_norm"]) or row["logprob_gap"] > LARGEST_GAP or not row["grad_norm"]:
            sys.exit(
                f"Error: {row['run']} has a logprob_gap of {row['logprob_gap']} and a gradient of {row['grad_norm']}."
            )
