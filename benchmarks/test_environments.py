"""The built-in environments on the sample data: `pytest benchmarks/ -k environments`."""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from statistics import median
from time import perf_counter

import psutil
import pytest

from arl_envs import make
from arl_envs.registry import BUILTIN
from benchmarks.report import target
from tests.envs.games import DATA, needs_data

pytestmark = [pytest.mark.by_name, needs_data, pytest.mark.filterwarnings("ignore:Game .* is not fully supported")]

FOLDERS = {"alfworld": "alfworld", "webshop": "webshop", "math": "math", "swegym": "swe_gym"}
# These two are timed on a tool call, since their experts go straight to the grader.
TOOL_CALLS = {"math": "```python\nprint(6 * 7)\n```", "swegym": "shell ls"}
GROUP, MIB = 8, 2**20


@pytest.fixture(autouse=True, scope="module")
def home(tmp_path_factory):
    """Set ARL_HOME to keep what is built for the next run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARL_HOME", os.environ.get("ARL_HOME") or str(tmp_path_factory.mktemp("home")))
        yield


def build(name):
    return closing(make(name, DATA / FOLDERS[name] if name in FOLDERS else None))


def timed(call, *arguments, **named):
    start = perf_counter()
    call(*arguments, **named)
    return perf_counter() - start


def script(name, env):
    """Up to 20 actions for the episode that has just been reset."""
    if name in TOOL_CALLS:
        assert env.step(TOOL_CALLS[name])[4]["valid"]
        return [TOOL_CALLS[name]] * 3
    actions = [env.expert()]
    while not env.step(actions[-1])[2] and len(actions) < 20:
        actions.append(env.expert())
    return actions


@pytest.mark.parametrize("name", BUILTIN)
def test_speed(name, report, small):
    """Wall time, as some of the work is in child processes. What a task builds on disk is built before the timing."""
    times = {"reset, new task": [], "reset, same task": [], "step": []}
    with build(name) as env:
        scripts = {}
        for seed in range(2 if small else 4):
            env.reset(seed=seed)
            scripts[seed] = script(name, env)
        for _ in range(1 if small else 3):
            for seed, actions in scripts.items():
                if name == "alfworld":
                    sys.modules["arl_envs.alfworld.engine"].translate.cache_clear()
                times["reset, new task"].append(timed(env.reset, seed=seed))
                times["reset, same task"].append(timed(env.reset, seed=seed))
                times["step"] += [timed(env.step, action) for action in actions]
    rows = [
        {"call": call, "ms": 1e3 * median(took), "a second": 1 / median(took), "calls": len(took)}
        for call, took in times.items()
    ]
    report.add(f"environments-speed-{name}", f"{name}: the median call", rows)


def test_alfworld_group(report, small, monkeypatch):
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    from arl_envs.alfworld.engine import translate

    def through_the_package(seed):
        for env in theirs:
            env.load(str(ours[0].games[seed].path))
            text = env.reset().feedback
        return text

    def through_ours(seed):
        translate.cache_clear()
        return [env.reset(seed=seed)[0] for env in ours][-1]

    monkeypatch.setattr(sys, "argv", sys.argv)  # the package overwrites it
    theirs = [AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True))) for _ in range(GROUP)]
    with ExitStack() as stack:
        ours = [stack.enter_context(build("alfworld")) for _ in range(GROUP)]
        assert through_ours(0) == through_the_package(0)
        seeds = range(1, 2) if small else range(1, ours[0].num_tasks, 6)
        pairs = [(timed(through_ours, seed), timed(through_the_package, seed)) for seed in seeds]
    fast, slow = (sum(column) / len(pairs) for column in zip(*pairs, strict=True))
    rows = [{"loader": "arl_envs", "ms": 1e3 * fast}, {"loader": "the package's", "ms": 1e3 * slow}]
    title = f"alfworld: {GROUP} resets of a new game in one process, the mean of {len(pairs)} games"
    report.add("environments-group", title, rows, [target("the package's / ours", slow / fast, at_least=3)])


@pytest.mark.parametrize("name", BUILTIN)
def test_resources_are_level(name, report, small, tmp_path, monkeypatch):
    """Tasks change every 8 resets, as in training. Child processes count too."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    marks, rows = (8, 16, 24) if small else (100, 250, 500), []
    with build(name) as env:
        for number in range(1, marks[-1] + 1):
            env.reset(seed=number // GROUP)
            if number in marks:
                gc.collect()
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                row = {"resets": number, "peak MiB": sum(member.memory_info().rss for member in family) / MIB}
                row |= {"open files": sum(member.num_fds() for member in family), "processes": len(family)}
                rows.append(row | {"temporary files": len(list(tmp_path.iterdir()))})
    _, middle, last = rows
    growth = target(f"memory after {marks[2]} / after {marks[1]}", last["peak MiB"] / middle["peak MiB"], at_most=1.05)
    report.add(f"environments-resources-{name}", f"{name}: resources held, pytest's included", rows, [growth])
    assert all(last[key] <= middle[key] for key in ("open files", "processes", "temporary files"))
    assert not list(tmp_path.iterdir())
