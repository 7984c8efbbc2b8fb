"""A resumed Megatron run equals an unbroken one."""

import json
import shutil
from itertools import cycle, product

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cases import ROOT
from tests.support.processes import torchrun
from tests.support.runs import final_weights, metrics

pytestmark = [pytest.mark.heavy, pytest.mark.no_gpu, pytest.mark.megatron]


def run_cases(ranks, scratch, cases):
    output = torchrun(ranks, "-m", "tests.trainer.resume_check", scratch, *map(json.dumps, cases)).stdout
    assert output.count("checked") == ranks * len(cases)


PADDED = {"tp": 1, "pp": 2, "tied": True}  # DP 3 pads each bucket to a multiple of 384


@pytest.mark.slow
def test_a_resume_is_exact_where_buckets_are_padded(tmp_path):
    cases = [PADDED | {"dtype": "float32"}, {"tp": 2, "pp": 3, "tied": True, "dtype": "float16"}]
    run_cases(6, tmp_path, cases)


@pytest.mark.slow
def test_a_resume_is_exact_with_context_parallelism(tmp_path):
    cases = [
        {"tp": 2, "pp": 1, "cp": 2, "tied": False, "dtype": "bfloat16"},
        {"tp": 1, "pp": 2, "cp": 2, "tied": True, "dtype": "float32"},
    ]
    run_cases(4, tmp_path, cases)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", range(1, 7))
def test_a_resume_is_exact_in_every_layout(tmp_path, ranks):
    dtypes = cycle(["bfloat16", "float32", "float16"])
    sizes = range(1, ranks + 1)
    cases = [
        {"tp": tp, "pp": pp, "tied": tied, "dtype": next(dtypes)}
        for tp, pp, tied in product(sizes, sizes, (True, False))
        if ranks % (tp * pp) == 0
    ]
    for first in range(0, len(cases), 4):  # each case leaves process groups behind, which slow the next
        run_cases(ranks, tmp_path / str(first), cases[first : first + 4])


@pytest.mark.slow
def test_shifted_optimizer_state_is_refused_in_another_layout(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "data" / "run_v1_megatron", tmp_path / "stored")
    result = torchrun(1, ROOT / "tests/cpu_launch.py", "run/config.toml", "--learner.pp", "1", cwd=stored, check=False)
    assert "resume once with the learner.tp and learner.pp" in result.stderr


def test_a_stored_run_with_shifted_optimizer_state_resumes_rightly(tmp_path):
    """Commit a31e06b saved it at PP 2 × DP 3. `next.safetensors` is from that commit's unbroken run, a step later."""
    stored = shutil.copytree(ROOT / "tests" / "data" / "run_v1_megatron", tmp_path / "stored")
    history = metrics(stored / "run")

    result = torchrun(2, ROOT / "tests" / "cpu_launch.py", "run/config.toml", "--run.steps", "3", cwd=stored)

    assert "wrong offsets, which is now repaired" in result.stderr
    assert metrics(stored / "run")[:3] == history
    got = final_weights(stored / "run")
    want = load_file(stored / "next.safetensors")
    differences = torch.cat([(got[name] - want[name]).abs().flatten() for name in want])
    assert differences.max() < 3e-3, "a step moves a weight by about 1e-3"
    assert (differences > 1e-5).sum() <= 256, "so many entries' moments were never saved"
