"""A whole training step beside TRL's: `pytest benchmarks/ -k whole_step -s`.

Each side runs in a process of its own, on as many threads as torch takes by default. OMP_NUM_THREADS sets them.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import target
from benchmarks.whole_step.work import GROUP, PROMPT_TOKENS, REPLY_TOKENS
from tests.support.cases import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = torch.get_num_threads()
# Tasks, turns, the tokens in each of our training passes, the episodes in each of TRL's, and the speedup wanted.
CASES = {"single_turn": (2, 1, 512, 2, 2), "multi_turn": (2, 5, 1536, 2, 3)}
TINY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}

pytestmark = pytest.mark.by_name


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **TINY)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def step(side, model, tasks, turns, settings, *flags):
    work = {"model": str(model), "tasks": tasks, "turns": turns}
    command = [sys.executable, "-m", f"benchmarks.whole_step.{side}", json.dumps(work | {"settings": settings})]
    variables = {"PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in (".", "envs", "trainer"))}
    variables |= {"OMP_NUM_THREADS": str(THREADS), "CUDA_VISIBLE_DEVICES": "", "TRL_EXPERIMENTAL_SILENCE": "1"}
    done = subprocess.run([*command, *flags], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    row = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"step s"')))
    assert row["sampled tokens"] == tasks * GROUP * turns * REPLY_TOKENS
    return row


@pytest.mark.parametrize("name", CASES)
def test_whole_step(name, report, small, tiny):
    model, (tasks, turns, tokens, rows, wanted) = tiny if small else MODEL, CASES[name]
    ours = step("ours", model, tasks, turns, {"learner.pack_tokens": tokens})
    peer = step("peer", model, tasks, turns, {"per_device_train_batch_size": rows})
    speedup = peer["step s"] / ours["step s"]
    print(f"\nwhole_step {name} speedup {speedup:.2f}")
    report.add(
        f"whole_step_{name}",
        f"A whole step, {name}: {tasks} × {GROUP} episodes of {turns} turn(s), float32 on {THREADS} CPU thread(s)",
        [{"trainer": "arl-trainer"} | ours, {"trainer": "TRL"} | peer],
        [
            target("TRL's time / ours", speedup, at_least=wanted),
            target("our peak memory / TRL's", ours["peak MiB"] / peer["peak MiB"], at_most=1),
        ],
    )
    assert ours["prompt tokens"] == pytest.approx(peer["prompt tokens"], rel=2e-3)  # a reply may end its own turn
    assert turns > 1 or ours["prompt tokens"] == tasks * GROUP * PROMPT_TOKENS
    assert ours["distinct replies"] == tasks * GROUP * turns


def test_whole_step_scaling(report, small, tiny):
    times, settings = 2 if small else 10, {"learner.pack_tokens": 2048, "rollout.max_context": 8192}
    sizes = {"8 episodes of 5 turns": (1, 5), f"{times}× episodes": (times, 5), f"{times}× turns": (1, 5 * times)}
    rows = [{"step": name} | step("ours", tiny, *size, settings, "--learner-memory") for name, size in sizes.items()]
    # Multiply-adds: every weight for each token, and a score and a value in each head for each pair that attends.
    weights = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_pretrained(tiny).parameters())
    per_pair = 2 * TINY["num_hidden_layers"] * TINY["num_attention_heads"] * TINY["head_dim"]
    work = [row["tokens"] * weights + row["pairs"] * per_pair for row in rows]
    targets = []
    for row, needed in zip(rows[1:], work[1:], strict=True):
        slower, larger = (row[key] / rows[0][key] for key in ("step s", "learner MiB"))
        targets.append(target(f"{row['step']}: growth of time / of work", slower / (needed / work[0]), at_most=1))
        targets.append(target(f"{row['step']}: growth of the learner's memory", larger, at_most=1.25))
    kept = ("step", "step s", "rollout s", "update s", "tokens", "pairs", "largest pass", "learner MiB", "peak MiB")
    title = f"Scaling, on a tiny model with a budget of {settings['learner.pack_tokens']} tokens"
    report.add("whole_step_scaling", title, [{key: row[key] for key in kept} for row in rows], targets)
