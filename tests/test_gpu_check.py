"""`make gpu-check`, rehearsed on a CPU."""

import sys
import tarfile

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check.stages import Stage, stages
from tests.support.cases import ROOT
from tests.support.processes import python


@pytest.mark.heavy
@pytest.mark.no_gpu
@pytest.mark.slow
def test_a_stage_is_rehearsed(tmp_path):
    python("-m", "benchmarks.gpu_check", tmp_path, "--only", "profile")
    assert "| profile | passed |" in (tmp_path / "summary.md").read_text()
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert "gpu-check/profile.md" in archive.getnames()


@pytest.mark.slow
@pytest.mark.no_gpu
def test_a_whole_rehearsal_leaves_one_archive_and_a_page(tmp_path):
    python("-m", "benchmarks.gpu_check", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu-check.tar.gz", "summary.md"]
    page = (tmp_path / "summary.md").read_text()
    assert len(page.splitlines()) <= 50
    assert "this is a rehearsal" in page
    assert page.count("| passed |") == len(stages(tmp_path))
    for run in ("transformers, bfloat16", "transformers, float16", "megatron, bfloat16", "megatron, float16"):
        assert f"| {run} |" in page
    assert "entropy bonus" in page
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert archive.extractfile("gpu-check/summary.md").read().decode() == page
        assert {"gpu-check/tiles.json", "gpu-check/profile.md"} <= set(archive.getnames())
        assert str(ROOT) not in archive.extractfile("gpu-check/kernels.log").read().decode()


def test_a_stage_that_fails_or_hangs_costs_only_itself_and_a_later_call_adds_to_the_page(tmp_path, monkeypatch):
    scripts = {"broken": "raise ValueError('no | good')", "stuck": "import time; time.sleep(60)", "sound": "pass"}
    planned = [Stage(name, 2, [sys.executable, "-c", script]) for name, script in scripts.items()]
    monkeypatch.setattr(gpu_check, "stages", lambda _: planned)
    for call, (names, passes) in enumerate([(["broken", "stuck"], False), (["sound"], True)]):
        monkeypatch.setattr(sys, "argv", ["gpu_check", str(tmp_path / "results"), "--only", *names])
        (tmp_path / str(call)).mkdir()
        assert gpu_check.main(tmp_path / str(call)) == passes
    page = (tmp_path / "results" / "summary.md").read_text()
    for row in ("| broken | failed |", "`ValueError: no   good`", "| stuck | ran out of time |", "| sound | passed |"):
        assert row in page


def test_no_stage_may_take_over_eight_minutes(tmp_path):
    assert max(stage.seconds for stage in stages(tmp_path)) <= 480
