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

QWEN3_SMALL = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
REHEARSAL = "--run.steps=2", "--rollout.tasks=1", "--rollout.max_tokens=4", "--env.max_turns=1"
LARGEST_GAP = 0.1  # between the engine's log-probs and the learner's. A wrong mask or weight map is far above it


def train(model, backend, dtype):
    """Return the last step's figures. The first step's hold compilation."""
    script = "trainer/main.py" if ON_GPU else "tests/cpu_launch.py"
    config = Path(__file__).with_name("main_job.toml")
    flags = ["--model.name", model, "--model.dtype", dtype, "--learner.backend", backend]
    if not ON_GPU:
        flags += REHEARSAL
    device = torch.device("cuda" if ON_GPU else "cpu")
    with tempfile.TemporaryDirectory() as folder, PeakMemory(device) as memory:
        command = [sys.executable, *launcher(1), script, config, *flags, "--run.dir", folder]
        subprocess.run([str(part) for part in command], check=True)
        last = RunFolder(Path(folder)).metrics()[-1]
    return {
        "run": f"{backend}, {dtype}",
        "logprob_gap": last["logprob_gap"],
        "noise_clipped": last["noise_clipped"],
        "grad_norm": last["grad_norm"],
        "trained tokens/s": round(last["tokens_per_second_per_gpu/trained"]),
        "MFU": last.get("mfu"),
        "peak GiB": memory.bytes / 2**30 or None,
    }


def is_sound(row):
    """Whether the engine and the learner agree, and the update had a gradient."""
    if row["logprob_gap"] is None or row["logprob_gap"] > LARGEST_GAP:
        return False
    return bool(row["grad_norm"])


def main(results, learner):
    sizes = QWEN3_SMALL if ON_GPU else {}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny_model(scratch, **sizes)
        for dtype in ("bfloat16", "float16"):
            rows.append(train(scratch, learner, dtype))
            (results / f"main-job-{learner}.json").write_text(json.dumps({"format_version": 1, "rows": rows}))
    for row in rows:
        if not is_sound(row):
            sys.exit(
                f"Error: {row['run']} has a logprob_gap of {row['logprob_gap']} and a gradient of {row['grad_norm']}."
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
