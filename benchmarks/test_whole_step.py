"""A whole training step beside TRL's: `pytest benchmarks/ -k whole_step -s`.

Each side runs in a process of its own, on as many threads as torch takes by default. OMP_NUM_THREADS sets them.
Parts of a case's name select it, as in `-k "whole_step and single_turn and bf16"`.
"""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.report import target
from benchmarks.whole_step.launch import THREADS, step
from benchmarks.whole_step.models import MODEL, TINY, save_tiny
from benchmarks.whole_step.trl_settings import BEST
from benchmarks.whole_step.work import FIGURES, GROUP, PROMPT_TOKENS, TASKS, Work

TURNS = {"single_turn": 1, "multi_turn": 5}
WANTED_SPEEDUP = {"single_turn": 6, "multi_turn": 4}
CASES = {
    "single_turn": ("single_turn", "float32", "transformers"),
    "single_turn_megatron": ("single_turn", "float32", "megatron"),
    "single_turn_bf16": ("single_turn", "bfloat16", "transformers"),
    "multi_turn": ("multi_turn", "float32", "transformers"),
    "multi_turn_bf16": ("multi_turn", "bfloat16", "transformers"),
}

pytestmark = pytest.mark.by_name


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("tiny")))


@cache
def trl_step(model, turns, dtype):
    """Both of our learners are compared with this one measurement."""
    return step("peer", Work(model=model, tasks=TASKS, turns=turns, dtype=dtype, settings=BEST))


@pytest.mark.parametrize("name", CASES)
def test_whole_step(name, report, small, tiny):
    shape, dtype, backend = CASES[name]
    if dtype == "bfloat16" and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("This CPU has no bf16 instructions.")
    model = tiny if small else MODEL
    turns = TURNS[shape]
    settings = {"learner.backend": backend}
    ours = step("ours", Work(model=model, tasks=TASKS, turns=turns, dtype=dtype, settings=settings))
    peer = trl_step(model, turns, dtype)
    speedup = peer["step s"] / ours["step s"]
    print(f"\nwhole_step {name} speedup {speedup:.2f}")
    rows = {f"arl-trainer, {backend}": ours, "TRL": peer}
    report.add(
        f"whole_step_{name}",
        f"A whole step: {TASKS} × {GROUP} episodes of {turns} turn(s) and {ours['updates']} updates, in {dtype} on "
        f"{THREADS} CPU thread(s). TRL's settings: {BEST}",
        [{"trainer": trainer} | {key: row[key] for key in FIGURES} for trainer, row in rows.items()],
        [
            target("TRL's time / ours", speedup, at_least=WANTED_SPEEDUP[shape]),
            target("our peak memory / TRL's", ours["peak MiB"] / peer["peak MiB"], at_most=1),
        ],
    )
    assert ours["prompt tokens"] == pytest.approx(peer["prompt tokens"], rel=2e-3)  # a reply may end its own turn
    assert turns > 1 or ours["prompt tokens"] == TASKS * GROUP * PROMPT_TOKENS
    assert ours["distinct replies"] == TASKS * GROUP * turns


def test_whole_step_scaling(report, small, tiny):
    times = 2 if small else 10
    settings = {"learner.pack_tokens": 2048, "rollout.max_context": 8192}
    sizes = {"8 episodes of 5 turns": (1, 5), f"{times}× episodes": (times, 5), f"{times}× turns": (1, 5 * times)}
    rows = []
    for name, (tasks, turns) in sizes.items():
        work = Work(model=tiny, tasks=tasks, turns=turns, updates=1, dtype="float32", settings=settings)
        rows.append({"step": name} | step("ours", work, "--learner-memory"))
    # Multiply-adds: every weight for each token, and a score and a value in each head for each pair that attends.
    weights = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_pretrained(tiny).parameters())
    per_pair = 2 * TINY["num_hidden_layers"] * TINY["num_attention_heads"] * TINY["head_dim"]
    needs = [row["tokens"] * weights + row["pairs"] * per_pair for row in rows]
    targets = []
    for row, needed in zip(rows[1:], needs[1:], strict=True):
        slower, larger = (row[key] / rows[0][key] for key in ("step s", "learner MiB"))
        targets.append(target(f"{row['step']}: growth of time / of work", slower / (needed / needs[0]), at_most=1))
        targets.append(target(f"{row['step']}: growth of the learner's memory", larger, at_most=1.25))
    kept = ("step", "step s", "rollout s", "learning s", "tokens", "pairs", "largest pass", "learner MiB", "peak MiB")
    title = f"Scaling, on a tiny model with a budget of {settings['learner.pack_tokens']} tokens"
    report.add("whole_step_scaling", title, [{key: row[key] for key in kept} for row in rows], targets)
