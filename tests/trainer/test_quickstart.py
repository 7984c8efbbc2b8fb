"""The real pretrained model."""

import pytest

from tests.support.processes import torchrun
from tests.support.runs import metrics


@pytest.mark.heavy
def test_the_quickstart_learns_the_format_and_then_improves(tmp_path):
    shortened = "--run.steps 4 --rollout.tasks 12 --eval.episodes 48 --learner.warmup_steps 1"
    torchrun(1, "trainer/main.py", "quickstart", "--run.dir", tmp_path, *shortened.split())
    first, *steps = metrics(tmp_path)
    assert first["eval/valid"] > 0.95
    assert first["eval/success"] < 0.5
    assert steps[-1]["eval/success"] > first["eval/success"] + 0.15
    assert max(line["logprob_gap"] for line in steps) < 1e-4


@pytest.mark.slow
def test_the_quickstart_reaches_85_percent(tmp_path):
    torchrun(1, "trainer/main.py", "quickstart", "--run.dir", tmp_path)
    history = metrics(tmp_path)
    assert history[0]["eval/success"] < 0.5
    assert history[-1]["eval/success"] >= 0.85


@pytest.mark.slow
def test_textworld_small_builds_its_games_and_its_clip_acts(tmp_path):
    shortened = (
        "--run.steps 1 --sft.steps 3 --sft.episodes 2 --rollout.tasks 2 --rollout.group_size 4 --eval.episodes 2"
    )
    job = "textworld_small", "--run.dir", tmp_path / "run", "--env.options.num_tasks", 4, *shortened.split()
    output = torchrun(1, "trainer/main.py", *job, ARL_HOME=str(tmp_path / "home")).stdout
    assert "with the C++ kernel" in output
    assert len(list((tmp_path / "home").rglob("test/*/game.z8"))) == 3  # two are scored, and one is tried at load
    _, step = metrics(tmp_path / "run")
    assert step["clipped"] > step["clipped_first"] == 0
    assert step["logprob_gap"] < 1e-4


@pytest.mark.slow
def test_textworld_small_gains_15_points(tmp_path):
    torchrun(1, "trainer/main.py", "textworld_small", "--run.dir", tmp_path, seconds=7200)
    first, *_, last = metrics(tmp_path)
    assert first["eval/episodes"] >= 150
    assert first["eval/success"] >= 0.4
    assert last["eval/success"] >= first["eval/success"] + 0.15
