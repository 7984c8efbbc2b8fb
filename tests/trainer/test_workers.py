"""Environments in worker processes: what hangs, dies or raises costs one episode."""

import psutil
import pytest

from arl_trainer.collect.tasks import repeated
from tests.support.rollouts import Scripted, one_task, roll_out, runner_for
from tests.support.runs import episodes, metrics, resolved, train

pytestmark = pytest.mark.heavy

FRAGILE = '''
import os, subprocess, time
import gymnasium

class Fragile(gymnasium.Env):
    """Three turns and a win, except in the episodes whose rollout seed is listed."""

    def __init__(self, fault="", victims=(), share=0, repeats=True):
        self.fault, self.victims, self.share, self.repeats = fault, victims, share, repeats

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        self.victim = options["rollout_seed"] in self.victims or options["rollout_seed"] % 100 < self.share
        if self.victim and self.fault == "hang in reset":
            time.sleep(1000)
        return "turn 0", {"state": 0 if self.repeats else os.getpid()}

    def step(self, action):
        self.turn += 1
        if self.victim and self.turn == 2:
            if self.fault == "hang":
                subprocess.run(["sleep", "1000"])
            if self.fault == "die":
                os._exit(7)
            if self.fault == "slow":
                time.sleep(2)
            if self.fault == "raise":
                raise KeyError("\\x1b[2J")
        won = self.turn == 3
        state = self.turn if self.repeats else os.getpid()
        info = {"success": won, "state": state, "task_type": "odd" if self.victim else "even", "score": 0.5}
        return f"turn {self.turn}", float("nan" if self.victim and self.fault == "nan" else won), won, False, info
'''


@pytest.fixture
def fragile(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    before = set(psutil.Process().children(recursive=True))
    yield f"{tmp_path}/fragile.py:Fragile"
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", "1000"]]


def play_eight(model, name, fault, engine=None, repeats=True, **changes):
    """The third episode is the victim."""
    config, pretrained = resolved(model, env__name=name, **{"env__workers": 2, "env__timeout": 1} | changes)
    with runner_for(config, pretrained) as runner:
        tasks = repeated(one_task(config, runner), 8)
        tasks[0].env.options.update(fault=fault, victims=[tasks[2].seed % 2**31], repeats=repeats)
        return roll_out(runner, engine or Scripted([5]), tasks)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", "step() took more than 1 s"),
        ("hang in reset", "reset() took more than 1 s"),
        ("die", "died in step(), with status 7"),
        ("raise", 'raise KeyError("'),
        ("nan", "The reward is nan"),
    ],
)
def test_a_fault_costs_one_episode(tiny_model, fragile, fault, message):
    played = play_eight(tiny_model, fragile, fault)
    assert [(episode.failed, bool(episode.success)) for episode in played] == [(n == 2, n != 2) for n in range(8)]
    assert message in played[2].last_observation
    assert ("hang" in fault) == ('"1000"' in played[2].last_observation or "sleep(1000)" in played[2].last_observation)
    assert "arl_trainer" not in played[2].last_observation


def test_an_episode_that_cannot_be_rebuilt_is_not_continued(tiny_model, fragile):
    played = play_eight(tiny_model, fragile, "die", repeats=False)
    assert "led to another state" in played[0].last_observation
    assert [episode.failed for episode in played[4:]] == [False] * 4


def test_a_slow_environment_holds_up_only_its_own_worker(tiny_model, fragile):
    engine = Scripted([5])
    play_eight(tiny_model, fragile, "slow", engine, env__timeout=30)
    keys = [request.key for request in engine.requests]
    assert all(keys[: -keys[::-1].index(2)].count(key) == 3 for key in range(4, 8))


def test_a_worker_keeps_to_its_number_of_episodes(tiny_model, fragile):
    engine = Scripted([5])
    play_eight(tiny_model, fragile, "", engine, env__episodes_per_worker=1, env__workers=1)
    assert [request.key for request in engine.requests] == [key for key in range(8) for _ in range(3)]


def test_a_failed_episode_is_counted_and_left_out(tiny_model, fragile, tmp_path, capsys):
    settings = {"env__name": fragile, "env__options__fault": "raise", "sft__steps": 0, "algorithm__format_penalty": 0}
    settings |= {"run__steps": 1, "algorithm__preset": "grpo", "eval__samples": 2, "run__outage_seconds": 0}
    line = metrics(train(tiny_model, tmp_path / "run", env__options__share=20, **settings))[1]
    played = episodes(tmp_path / "run", 1)
    assert 0 < line["train/failed"] == sum(one["ending"] == "failed" for one in played) == 16 - line["train/episodes"]
    assert {turn["advantage"] for one in played if one["success"] for turn in one["turns"]} == {0}
    assert (line["train/success"], line["eval/success"]) == (line["train/episodes"] / 16, line["eval/episodes"] / 16)
    output = capsys.readouterr().out
    assert "The environment failed in" in output
    assert "\x1b" not in output

    with pytest.raises(SystemExit):
        train(tiny_model, tmp_path / "worse", env__options__share=90, **settings)
    assert f'File "{fragile.partition(":")[0]}", line' in capsys.readouterr().err


FORKING = """
import multiprocessing, time
import gymnasium

class Forking(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return f"task {seed}", {}

    def step(self, action):
        child = multiprocessing.Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(5)
        return "", 0.0, True, False, {"success": child.exitcode == -15}
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_can_end_its_own_children(tiny_model, tmp_path, workers):
    (tmp_path / "forking.py").write_text(FORKING)
    settings = {"env__name": f"{tmp_path}/forking.py:Forking", "env__workers": workers, "eval__episodes": 2}
    (line,) = metrics(train(tiny_model, tmp_path / "run", run__steps=0, sft__steps=0, **settings))
    assert line["eval/success"] == 1
