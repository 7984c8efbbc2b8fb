"""Saves in the background: what counts when, what a failure leaves, and the reference that is stored once."""

import errno
import json
import math
import shutil
import threading
from itertools import combinations
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.testing import assert_close

from arl_trainer.cli import main
from arl_trainer.core import host_memory
from arl_trainer.core.errors import Halt
from arl_trainer.core.formats import Finding
from arl_trainer.core.ranks import ALONE, Ranks
from arl_trainer.core.snapshot import Snapshot
from arl_trainer.learner import chunks
from arl_trainer.learner.chunks import Chunk, load_chunks, rectangles, save_chunks, whole_chunk
from arl_trainer.models import weight_files
from arl_trainer.runs import guard
from arl_trainer.runs.run import Run
from tests.support.cases import ROOT
from tests.support.processes import torchrun, wait_until
from tests.support.runs import assert_same_run, final_weights, flags, metrics, train
from tests.trainer.test_run_folder import flip_a_bit

SETTINGS = {"run__steps": 4, "sft__steps": 0, "checkpoint__every": 2, "algorithm__kl_coef": 0.1}
SETTINGS |= {"rollout__tasks": 2, "env__max_turns": 2, "env__workers": 0, "eval__episodes": 2}
PATIENCE = 60  # seconds, after which a test fails in place of hanging


@pytest.fixture(scope="module")
def unbroken(cloned, tmp_path_factory):
    return train(cloned, tmp_path_factory.mktemp("unbroken"), **SETTINGS)


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def reference_of(run, step):
    return run / f"checkpoints/step_{step:06}/reference/__0_0.distcp"


def after_update(monkeypatch, act):
    """Call `act` with the step, in the middle of each."""
    real = Run.record_training
    monkeypatch.setattr(Run, "record_training", lambda run, step, *rest: (real(run, step, *rest), act(step)))


def before_writing(monkeypatch, act):
    """Call `act` with the folder, before each file of a checkpoint's tensors is written."""
    real = chunks._write_file

    def write(copies, folder, number):
        act(folder)
        return real(copies, folder, number)

    monkeypatch.setattr(chunks, "_write_file", write)


def resume_from_step_2(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "checkpoints" / "step_000004")
    main(["train", str(copy / "config.toml")])
    return copy


@pytest.mark.parametrize("shape", [(7,), (4, 5), (1, 4, 5), (2, 3, 2)])
def test_rectangles_cover_a_flat_range_in_order(shape):
    entries = torch.arange(math.prod(shape)).view(shape)
    for start, stop in combinations(range(entries.numel() + 1), 2):
        cuts = list(rectangles(shape, start, stop))
        parts = [entries[tuple(slice(at, at + size) for at, size in zip(*cut, strict=True))] for cut in cuts]
        assert torch.cat([part.flatten() for part in parts]).tolist() == list(range(start, stop))
        assert len(cuts) <= 2 * entries.squeeze().dim() - 1


def test_a_snapshot_keeps_the_values_of_its_moment_in_a_form_that_torch_reads(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SHARD_BYTES", 30)
    live = torch.arange(20.0).view(4, 5)
    parts = [
        Chunk(key="matrix", whole_shape=(4, 5), offsets=(0, column), values=live[:, column : column + 2])
        for column in (0, 2, 4)
    ]
    snapshot = Snapshot(ranks, room=50)
    save_chunks(parts, tmp_path, snapshot)
    assert [file.name for file in tmp_path.iterdir()] == ["__1_0.distcp"], "only the second file did not fit"
    live.zero_()
    snapshot.write(ranks)
    loaded = {"matrix": torch.empty(4, 5)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_close(loaded["matrix"], torch.arange(20.0).view(4, 5), atol=0, rtol=0)

    with pytest.raises(dcp.CheckpointException, match=r"matrix has the shape \(4, 5\), and not \(2, 5\)"):
        load_chunks([whole_chunk("matrix", torch.empty(2, 5))], tmp_path)
    snapshot = Snapshot(ranks)
    save_chunks(parts[:2], tmp_path / "holed", snapshot)
    with pytest.raises(Halt, match="16 entries of matrix, which has 20"):
        snapshot.write(ranks)


def test_the_ranks_take_a_models_files_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 100)
    weights = {f"layer{number}": torch.randn(10) for number in range(7)}
    first, second = (Snapshot(Ranks(rank, 2, torch.device("cpu")), room) for rank, room in enumerate((160, 0)))
    for snapshot in (first, second):
        weight_files.write_weights(weights.items(), tmp_path, snapshot)
    assert not first.overflowed
    assert sorted(file.name for file in tmp_path.iterdir()) == ["1.partial", "3.partial"]
    first.write(ALONE)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert_close({name: load_file(tmp_path / file)[name] for name, file in files.items()}, weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_a_jobs_memory_limit_counts(tmp_path, monkeypatch, membership, folder, names):
    limit, usage, prefix = names
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"7:cpu,cpuacct:/\n{membership}\n")
    (tmp_path / folder / "step" / limit).write_text("max\n")
    (tmp_path / folder / limit).write_text("1000\n")
    (tmp_path / folder / usage).write_text("900\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 870\n{prefix}active_file 10\n{prefix}inactive_file 20\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    assert host_memory.available_bytes() == 130


@pytest.mark.heavy
def test_training_goes_on_during_a_write_which_counts_as_soon_as_it_ends(cloned, unbroken, tmp_path, monkeypatch):
    run = tmp_path / "run"
    disk = threading.Event()
    real = weight_files.save_file

    def slow_export(*arguments, **options):
        assert disk.wait(PATIENCE)
        real(*arguments, **options)

    def watch(step):
        if step == 4:  # two updates after the snapshot
            assert saved(run) == [".step_000002.partial"]
            assert not (run / "best").exists()
            disk.set()
            wait_until(lambda: saved(run) == ["step_000002"], PATIENCE)
            assert (run / "best" / "best.json").exists()

    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "save_file", slow_export)
        after_update(patch, watch)
        train(cloned, run, **SETTINGS)
    assert_same_run(resume_from_step_2(run, tmp_path / "resumed"), unbroken)
    assert_close(*(load_file(one / "best/model.safetensors") for one in (run, unbroken)), atol=0, rtol=0)


@pytest.mark.heavy
def test_a_failed_write_ends_the_run_and_deletes_nothing(cloned, unbroken, tmp_path, monkeypatch, capsys):
    def fill_the_disk(folder):
        if "step_000002" in folder.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = SETTINGS | {"checkpoint__every": 1, "checkpoint__keep": 1}
    with monkeypatch.context() as patch:
        before_writing(patch, fill_the_disk)
        with pytest.raises(SystemExit, match="2"):
            train(cloned, tmp_path, **settings)
    assert "step_000002 cannot be written ([Errno 28] No space left on device)" in capsys.readouterr().err
    assert saved(tmp_path) == ["step_000001"]
    assert_same_run(train(cloned, tmp_path, **settings), unbroken)


@pytest.mark.heavy
def test_a_crash_lets_the_write_under_way_finish(cloned, tmp_path, monkeypatch):
    crashed = threading.Event()

    def crash(step):
        if step == 3:
            threading.Timer(0.2, crashed.set).start()
            raise ZeroDivisionError

    before_writing(monkeypatch, lambda _: crashed.wait(PATIENCE))
    after_update(monkeypatch, crash)
    with pytest.raises(ZeroDivisionError):
        train(cloned, tmp_path, **SETTINGS)
    assert saved(tmp_path) == ["step_000002"]


@pytest.mark.heavy
def test_a_rollback_waits_for_the_checkpoint_that_it_returns_to(cloned, unbroken, tmp_path, monkeypatch):
    disk = threading.Event()

    def collapse_once_at_step_3(history, findings, checkpoints, *_):
        if history[-1]["step"] != 3 or findings:
            return None
        assert checkpoints == [0, 2]
        assert saved(tmp_path) == [".step_000002.partial", "step_000000"]
        threading.Timer(0.2, disk.set).start()
        return Finding(step=3, kind="format_decay", cause="", evidence="", advice="", action="rollback", to_step=2)

    before_writing(monkeypatch, lambda folder: "step_000002" in folder.name and disk.wait(PATIENCE))
    monkeypatch.setattr(guard, "judge", collapse_once_at_step_3)
    train(cloned, tmp_path, **SETTINGS, guard__action="rollback", guard__lr_factor=1)
    assert json.loads((tmp_path / "guard.jsonl").read_text())["to_step"] == 2
    assert_close(final_weights(tmp_path), final_weights(unbroken), atol=0, rtol=0)


@pytest.mark.heavy
def test_the_reference_is_stored_once(unbroken):
    assert reference_of(unbroken, 2).samefile(reference_of(unbroken, 4))
    index = dcp.FileSystemReader(unbroken / "checkpoints/step_000004").read_metadata()
    assert not any("reference" in key for key in index.state_dict_metadata)


@pytest.mark.heavy
def test_a_save_needs_neither_links_nor_spare_memory(cloned, unbroken, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1000)
    train(cloned, tmp_path, **SETTINGS | {"run__steps": 3})
    assert capsys.readouterr().out.count("Host memory is too short") == 1
    assert not reference_of(tmp_path, 2).samefile(reference_of(tmp_path, 3))
    assert_close(final_weights(train(cloned, tmp_path, **SETTINGS)), final_weights(unbroken), atol=0, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("last_step", [2, 3])
def test_a_damaged_reference_is_written_again(cloned, unbroken, tmp_path, monkeypatch, capsys, last_step):
    def damage(step):
        if step == 2:
            wait_until(reference_of(tmp_path, 1).exists, PATIENCE)
            flip_a_bit(reference_of(tmp_path, 1))

    with monkeypatch.context() as patch:
        after_update(patch, damage)
        train(cloned, tmp_path, **SETTINGS | {"run__steps": last_step, "checkpoint__every": 1})
    assert "step_000002 shares with earlier checkpoints is damaged" in capsys.readouterr().out
    assert_close(final_weights(train(cloned, tmp_path, **SETTINGS)), final_weights(unbroken), atol=0, rtol=0)
    assert f"Resuming after step {last_step}" in capsys.readouterr().out


def stored_run(learner, folder):
    """Commit ae7cb3e saved it in format 2, with a reference. `next.safetensors` is its policy a step later."""
    stored = shutil.copytree(ROOT / "tests" / "data" / f"run_v2_{learner}", folder)
    shutil.copytree(ROOT / "tests" / "data" / "run_v1_megatron" / "start", stored / "start")
    return stored


def assert_took_its_next_step(stored):
    assert_close(final_weights(stored / "run"), load_file(stored / "next.safetensors"), atol=2e-5, rtol=0)
    assert metrics(stored / "run")[3]["kl"] == pytest.approx(-0.0069612, rel=1e-3)


@pytest.mark.heavy
def test_a_run_of_format_2_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(stored := stored_run("transformers", tmp_path / "stored"))
    main(["train", "run/config.toml", "--run.steps", "3"])
    assert_took_its_next_step(stored)


@pytest.mark.heavy
@pytest.mark.no_gpu
@pytest.mark.megatron
def test_a_megatron_run_of_format_2_resumes_in_another_layout(tmp_path):
    """It was saved at PP 2."""
    stored = stored_run("megatron", tmp_path / "stored")
    torchrun(1, ROOT / "tests/cpu_launch.py", "run/config.toml", "--run.steps", "3", "--learner.pp", "1", cwd=stored)
    assert_took_its_next_step(stored)
    assert reference_of(stored / "run", 2).samefile(reference_of(stored / "run", 3))


FULL_DISK_ON_THE_SECOND_RANK = """
import os, sys
from arl_trainer.cli import main
from arl_trainer.learner import chunks

real = chunks._write_file
def write(copies, folder, number):
    if number == 1 and "step_000002" in folder.name:
        raise OSError("No space left on device")
    return real(copies, folder, number)
chunks._write_file = write
try:
    main(["train", "quickstart", *sys.argv[1:]])
except SystemExit as end:
    print(f"rank {os.environ['RANK']} ended with {end.code}", flush=True)
"""


@pytest.mark.slow
@pytest.mark.no_gpu
def test_one_ranks_failure_ends_every_rank_with_its_cause(cloned, tmp_path):
    (tmp_path / "job.py").write_text(FULL_DISK_ON_THE_SECOND_RANK)
    settings = SETTINGS | {"checkpoint__every": 1, "checkpoint__keep": 1}
    result = torchrun(2, tmp_path / "job.py", *flags(cloned, tmp_path / "run", **settings))
    assert result.stdout.count("ended with 2") == 2
    assert "step_000002 cannot be written (No space left on device)" in result.stderr
    assert saved(tmp_path / "run") == ["step_000001"]
