"""What one loss call asks of a GPU, counted on the fake card at a real model's size."""

import pytest

from tests.support.fake_gpu.loss_counts import counted

SHAPE = {"tokens": 8192, "width": 4096, "vocab": 151936}
CASES = {
    "plain": {},
    "bonus, scaled": {"entropy": 0.01, "scale": 3.0},
    "long turns": {"entropy": 0.01, "turn": 1024},
    "buffer": {"entropy": 0.01, "scale": 3.0, "buffer": True},
    "float16": {"entropy": 0.01, "scale": 1024.0, "dtype": "float16"},
}


@pytest.mark.heavy
@pytest.mark.no_gpu
def test_a_call_takes_60_launches_2_syncs_and_1_gib_at_most(tmp_path):
    results = counted(tmp_path, [SHAPE | case for case in CASES.values()])
    for name, counts in zip(CASES, results, strict=True):
        assert counts["launches"].count("head_forward") >= 6, name  # three chunks, each with its overflow guard
        assert len(counts["launches"]) <= 60, (name, counts["launches"])
        assert len(counts["syncs"]) == (0 if name == "buffer" else 1), (name, counts["syncs"])
        assert 2**29 < counts["workspace"] <= 2**30, name
