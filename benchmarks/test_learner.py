"""The learner alone: one update, with random weights in a real model's shape."""

import json

import pytest
import torch

from arl_kernels.backends.plain import cpu_has_bf16
from benchmarks.gpu_check.main_job import QWEN3_SMALL
from benchmarks.report import target
from tests.support.processes import python
from tests.support.tiny import save_tiny_model

pytestmark = pytest.mark.by_name

ON_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if ON_GPU or cpu_has_bf16() else "float32"
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
LONG = 16384
PRIME_RL_TOKENS_A_SECOND = 11_900  # its published figure for the same work on one H100


def model_for(folder, small):
    """Return its name and its folder."""
    positions = {"max_position_embeddings": 2 * LONG}
    if small:
        return "a tiny model", save_tiny_model(folder, **positions)
    if ON_GPU:
        return "Qwen3-0.6B", save_tiny_model(folder, **QWEN3_SMALL, **positions)
    return "SmolLM2-135M", save_tiny_model(folder, "llama", **SMOLLM2, **positions)


def measured(model, work, **learner):
    arguments = model, json.dumps(work | {"dtype": DTYPE}), json.dumps(learner)
    output = python("-m", "benchmarks.learner.update", *arguments, OMP_NUM_THREADS="1", seconds=3600).stdout
    return json.loads(output.rpartition("\nfigures ")[2].splitlines()[0])


def test_learner_with_trees(report, small, tmp_path):
    name, model = model_for(tmp_path, small)
    prompt, reply = (100, 12) if small else (1000, 128)
    work = {"prompt": prompt, "reply": reply, "replies": 8, "packings": ["trees", "none"]}
    figures = measured(model, work, backend="megatron", pack_tokens=LONG if ON_GPU else 2304)
    rows = [{"prefixes": "arl, as trees"} | figures["trees"], {"prefixes": "not shared"} | figures["none"]]
    for row in rows:
        del row["tokens/s"]  # the two compute different numbers of tokens for the same result
    speedup = target("a Megatron update, trees against none", rows[1]["ms"] / rows[0]["ms"], at_least=3)
    title = f"A Megatron update of {name} in {DTYPE}: 8 replies of {reply} tokens on a prompt of {prompt:,}"
    report.add("learner_trees", title, rows, [speedup])


def test_learner_on_one_long_sequence(report, small, tmp_path):
    if not ON_GPU and not small:
        pytest.skip("Its target is for an H100. Pass --small to rehearse it.")
    name, model = model_for(tmp_path, small)
    length = 256 if small else LONG
    work = {"prompt": 1, "reply": length, "replies": 1, "packings": ["trees"]}
    rows = []
    for backend in ("megatron", "transformers"):
        for kernels in ("auto", "triton") if ON_GPU else ("auto",):
            figures = measured(model, work, backend=backend, kernels=kernels, liger=ON_GPU, pack_tokens=length)
            rows.append({"learner": f"arl {backend}, kernels {kernels}"} | figures["trees"])
    speedup = rows[0]["tokens/s"] / PRIME_RL_TOKENS_A_SECOND
    targets = [target("Megatron against prime-rl's published figure on an H100", speedup, at_least=3)] if ON_GPU else []
    report.add("learner_alone", f"An update of {name} in {DTYPE}, on one sequence of {length:,} tokens", rows, targets)
