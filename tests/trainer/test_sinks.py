"""The trackers, with the real libraries and offline. Stand-ins only play a library that fails."""

import json
import os
import sys
import time

import pytest

from arl_trainer.core.errors import UsageError
from arl_trainer.runs import sinks
from arl_trainer.runs.sinks import check_sinks, open_sinks

pytestmark = pytest.mark.heavy

CONFIG = {"learner": {"lr": 0.5}}


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def log_a_rollback_and_a_resume(name, folder):
    said = []
    for session in ([(0, 0.0), (1, 1.0), (2, -1.0), (3, -1.0), (2, 2.0), (3, -2.0)], [(3, 3.0), (4, 4.0)]):
        with open_sinks([name], folder, CONFIG, said.append) as record:
            for step, value in session:
                record({"step": step, "train/return": value, "grad_norm": float("nan")})
        time.sleep(1)  # both libraries order their files by the second
    assert said == [f"The {name} sink writes to {folder / name}"] * 2


def test_tensorboard_shows_the_last_try_of_each_step(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    log_a_rollback_and_a_resume("tensorboard", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    shown = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors("train/return")]
    assert shown == [(step, step) for step in range(5)]
    assert b'"lr": 0.5' in events.Tensors("config")[-1].tensor_proto.string_val[0]


def wandb_records(path):
    """A .wandb file is a 7-byte header and a LevelDB log: blocks of 32 KiB, in which each piece has a 7-byte head."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_wandb_keeps_repeated_steps_in_one_run(tmp_path):
    log_a_rollback_and_a_resume("wandb", tmp_path)
    records = [record for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    starts = [record.run for record in records if record.HasField("run")]
    assert [run.run_id for run in starts] == [(tmp_path / "wandb" / "run_id").read_text()] * 2
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["learner"] == {"lr": 0.5}
    histories = (record.history.item for record in records if record.HasField("history"))
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in histories]
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 2, 3, 3, 4]
    assert [row["train/return"] for row in rows] == [0, 1, -1, -1, 2, -2, 3, 4]
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "step" for record in records)


BROKEN = """
import os, time, types
open(os.environ["PID_FILE"], "w").write(str(os.getpid()))
print("chatter")
def fail(*_, **__): {failure}
def fine(*_, **__): return run
run = types.SimpleNamespace(define_metric=fine, log=fine, finish=fine, offline=True)
Settings = init = fine
{where} = fail
"""


@pytest.mark.parametrize(
    ("where", "failure", "limit", "cause"),
    [
        ("init", "raise ValueError('no key')", None, "ValueError: no key"),
        ("run.log", "os._exit(9)", None, "its process ended"),
        ("run.log", "time.sleep(600)", "ANSWER_SECONDS", "did not answer within 2 s"),
        ("run.finish", "time.sleep(600)", "CLOSE_SECONDS", "did not finish within 2 s"),
    ],
)
def test_a_failure_or_a_hang_is_said_once_and_stops_nothing(tmp_path, monkeypatch, where, failure, limit, cause):
    (tmp_path / "wandb.py").write_text(BROKEN.format(where=where, failure=failure))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pid"))
    if limit:
        monkeypatch.setattr(sinks, limit, 2)
    said = []
    with open_sinks(["wandb"], tmp_path / "run", CONFIG, said.append) as record:
        began = time.monotonic()
        for step in range(5):
            record({"step": step, "x" * 100_000: 1.0})  # more than a pipe holds
        assert time.monotonic() - began < 1
    failures = [line for line in said if "is off" in line]
    assert len(failures) == 1
    assert cause in failures[0]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_an_error_of_training_passes_through_a_sink_that_cannot_start(tmp_path):
    (tmp_path / "tensorboard").touch()
    said = []
    with pytest.raises(ZeroDivisionError), open_sinks(["tensorboard"], tmp_path, CONFIG, said.append) as record:
        record({"step": 1 / 0})
    assert ["File exists" in line for line in said] == [True]


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, name):
    check_sinks([name])
    (tmp_path / name).mkdir()  # its logs, which Python would take for a namespace package
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(UsageError, match=rf"pip install '\.\[{name}\]'"):
        check_sinks([name])
