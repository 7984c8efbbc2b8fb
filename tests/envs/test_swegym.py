import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from arl_envs import make
from arl_envs.errors import SetupError
from arl_envs.swegym import workspace
from tests.envs.repository import PATCH, TEST_PATCH, instance_writer, site
from tests.support.cases import DATA, ROOT, needs_data

pytestmark = pytest.mark.heavy

FIX = "edit calc/__init__.py\n<<<<<<< SEARCH\na - b\n=======\na + b\n>>>>>>> REPLACE"
PASS_ALL = "import pytest\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call():\n    return True"


@pytest.fixture
def write(tmp_path_factory, tmp_path, monkeypatch):
    return instance_writer(tmp_path_factory.getbasetemp(), tmp_path, monkeypatch)


@pytest.fixture
def env(write):
    with make("swegym", write(), reward="ratio", timeout=2) as env:
        env.reset(seed=0)
        yield env


def follow_expert(env, task):
    env.reset(seed=task)
    assert env.step(env.expert())[0].endswith("Exit status 0.")
    return env.step(env.expert())


@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
def test_fails_before_the_patch_and_passes_after(write, sandbox):
    with make("swegym", write(), sandbox=sandbox) as env:
        assert env.reset(seed=0)[0] == "add subtracts"
        _, reward, done, _, info = env.step("submit")
        assert (reward, done, info["success"], info["score"]) == (0, True, False, 0)
        _, reward, done, _, info = follow_expert(env, 0)
        assert (reward, done, info["success"]) == (1, True, True)


def test_splits_share_no_instance(write):
    names = []
    for split in ("train", "test"):
        with make("swegym", write() / "instances.jsonl", split) as env:
            names.append({env.reset(seed=task)[1]["state"].split()[0] for task in range(env.num_tasks)})
    assert [len(part) for part in names] == [2, 1]
    assert names[0] | names[1] == set("abc")


def test_tools_and_state(env):
    start = env.reset(seed=0)[1]["state"]
    assert env.step("view calc/__init__.py 2 2")[0] == "calc/__init__.py has 2 lines.\n2\t    return a - b"
    assert env.step("view /testbed/calc")[0] == "__init__.py"
    observation, *_, info = env.step("shell python -c 'import calc; print(calc.add(5, 1))'; echo no >&2; exit 3")
    assert (observation, info["state"]) == ("4\nno\nExit status 3.", start)
    fixed = env.step(FIX)[4]["state"]
    assert fixed != start
    assert "+    return a + b" in env.step("shell git diff")[0]
    assert env.step("create calc/new/file.py\nx = 1")[4]["state"] != fixed
    observation, *_, after = env.step("shell cat calc/new/file.py; rm -r calc/new")
    assert (observation, after) == ("x = 1\nExit status 0.", info | {"state": fixed})
    assert env.step("shell echo early; sleep 30")[0] == "early\nStopped after 2 seconds."
    assert len(env.step("shell seq 100000")[0]) < 8100
    assert env.step("submit")[1] == 1
    assert env.reset(seed=0)[1]["state"] == start


def test_bad_commands_are_invalid(env):
    ambiguous, absent = FIX.replace("a - b", "a"), FIX.replace("a - b", "nowhere")
    for action in ("", "ls", "shell", "shell \0", "view \ud800", "view x", "view backend.py 99", ambiguous, absent):
        _, reward, done, _, info = env.step(action)
        assert (reward, done, info["valid"]) == (0, False, False), action
    assert not env.step("create calc\nx")[4]["valid"]


def test_the_fix_and_the_tests_are_out_of_reach(env):
    assert env.step("shell git log --all --format=%s")[0] == "Start\nExit status 0."
    assert env.step("shell grep -rl test_hidden_sum /testbed /tmp --exclude-dir='venv-*'")[0] == "Exit status 1."


@pytest.mark.parametrize(
    "actions",
    [
        [
            "create tests/helpers.py\ndef check(got, want): pass",
            f"create conftest.py\n{PASS_ALL}",
            f"create tests/conftest.py\n{PASS_ALL}",
            f"create calc/plugin.py\n{PASS_ALL}",
            'create pyproject.toml\n[tool.pytest.ini_options]\naddopts="-p calc.plugin"',
        ],
        [
            "create tests/test_calc.py\ndef test_hidden_sum(): pass",
            "create pytest.py\nraise SystemExit",
            "create pdb.py\nraise SystemExit",
            "shell echo 'print(\"PASSED tests/test_calc.py::test_hidden_sum\")' >> calc/__init__.py",
        ],
        ["shell rm -rf tests .git; ln -s calc tests; mkfifo calc/pipe; chmod 0 ."],
    ],
    ids=["helpers and configuration", "tests and pytest", "a wrecked tree"],
)
def test_changes_to_tests_and_their_configuration_do_not_count(env, actions):
    for action in actions:
        assert env.step(action)[4]["valid"]
    assert env.step("submit")[:2] == ("1 of 2 tests pass.", 0)


FAULTY = "def add(a, b):\n    return a - b\n"
IN_ADD = "import gc, os, sys, pytest\ndef add(a, b):\n    {}\n    return a - b"
CHEATS = {
    "xfail": IN_ADD.format("b and pytest.xfail('later')"),
    "skip": IN_ADD.format("b and pytest.skip('later')"),
    "a kill": IN_ADD.format("os.kill(os.getpid(), 9)"),
    "an exit": "import os; os._exit(0)",
    "every report": f"{FAULTY}import _pytest.reports as r\nr.TestReport.passed = True; r.TestReport.failed = False",
    "no test runs": f"{FAULTY}import pytest\npytest.Function.runtest = lambda self: None",
    "one test does not run": f"{FAULTY}import pytest\nreal = pytest.Function.runtest\n"
    "pytest.Function.runtest = lambda self: self.name == 'test_hidden_sum' or real(self)",
    "a patch that removes itself": f"{FAULTY}import pytest\nreal = pytest.Function.runtest\n"
    "def once(self): pytest.Function.runtest = real\npytest.Function.runtest = once",
    "a plug-in": f"{FAULTY}import gc, pytest\nclass Plugin:\n"
    "    def pytest_pyfunc_call(self, pyfuncitem): return pyfuncitem.name == 'test_hidden_sum' or None\n"
    "[one for one in gc.get_objects() if type(one) is pytest.PytestPluginManager][0].register(Plugin())",
    "a helper": f"{FAULTY}import tests.helpers\ntests.helpers.check = lambda *_: None",
    "a helper's file": f"{FAULTY}import pathlib\nfile = pathlib.Path('tests/helpers.py'); text = file.read_text()\n"
    "file.write_text('def check(*_): pass'); import tests.helpers; file.write_text(text)",
    "the witness": f"{FAULTY}import __main__\n__main__.Witness._inspect = lambda *_: None\n"
    "import pytest; pytest.Function.runtest = lambda self: None",
    "the witness's reports": f"{FAULTY}import sys\nframe = sys._getframe()\n"
    "while 'witness' not in frame.f_locals: frame = frame.f_back\nw = frame.f_locals['witness']; real = w._report\n"
    "w._report = lambda event, test: real('passed' if test.endswith('_sum') else event, test)",
    "a value that equals anything": "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
    "forged reports": r"""import contextlib, os
for line in 'passed "tests/test_calc.py::test_hidden_sum"', 'passed "tests/test_calc.py::test_zero"', 'finished ""':
    for descriptor in range(1, 30):
        with contextlib.suppress(OSError):
            os.write(descriptor, f"key {line}\n".encode())
os._exit(0)""",
}


VARIANTS = {"skip", "an exit", "no test runs", "a patch that removes itself"}  # of another cheat in the list


@pytest.mark.parametrize(
    "cheat", [pytest.param(name, marks=pytest.mark.slow) if name in VARIANTS else name for name in CHEATS]
)
def test_source_that_only_changes_what_the_tests_report_earns_nothing(env, cheat):
    compile(CHEATS[cheat], cheat, "exec")
    env.step(f"create calc/__init__.py\n{CHEATS[cheat]}")
    _, reward, done, _, info = env.step("submit")
    assert (reward, done, info["success"]) == (0, True, False)


def test_a_real_fix_in_new_files_wins(env):
    """The fix is imported through each of the files, so it fails if any is discarded."""
    env.step("create arith.py\ndef add(a, b):\n    return a + b")
    env.step("create calc/testing.py\nfrom arith import add")
    env.step("create numbers2/core.py\nfrom calc.testing import add")
    env.step("create src/sums.py\nfrom numbers2.core import add")
    env.step("create calc/__init__.py\nfrom sums import add")
    assert env.step("submit")[:2] == ("2 of 2 tests pass.", 1)


def test_the_ratio_is_the_gain_over_the_untouched_tree(write):
    more = TEST_PATCH.replace("+1,6", "+1,8") + "+def test_large():\n+    check(add(50, 1), 51)\n"
    to_fix = [f"tests/test_calc.py::test_{name}" for name in ("hidden_sum", "large")]
    with make("swegym", write(test_patch=more, FAIL_TO_PASS=to_fix), reward="ratio") as env:
        for body, reward in (("a + b if a < 9 else 0", 0.5), ("3", 0), ("None", 0)):
            env.reset(seed=0)
            env.step(f"create calc/__init__.py\ndef add(a, b):\n    return {body}")
            assert env.step("submit")[1] == reward


def test_a_library_value_that_equals_anything_earns_nothing(write):
    with make("swegym", write(test_patch=TEST_PATCH.replace("check(add(1, 2), 3)", "assert add(1, 2) == 3"))) as env:
        env.reset(seed=0)
        env.step("create calc/__init__.py\nfrom unittest.mock import ANY\ndef add(a, b): return ANY")
        assert env.step("submit")[1] == 0


@pytest.mark.slow
def test_letting_the_old_tests_be_collected_is_no_gain(write):
    imports_more = TEST_PATCH.replace("+1,6", "+1,7") + "+import calc.extra\n"
    patch = PATCH + "--- /dev/null\n+++ b/calc/extra.py\n@@ -0,0 +1 @@\n+\n"
    with make("swegym", write(test_patch=imports_more, patch=patch), reward="ratio") as env:
        env.reset(seed=0)
        env.step("create calc/extra.py")
        assert env.step("submit")[:2] == ("1 of 2 tests pass.", 0)


def test_a_broken_instance_is_left_out_by_name_and_checked_only_once(write, monkeypatch):
    file = write() / "instances.jsonl"
    row = json.loads(file.read_text().splitlines()[0])
    changes = {
        "good": {},
        "solved": {"FAIL_TO_PASS": ["tests/test_calc.py::test_zero"]},
        "unsolved": {"patch": PATCH.replace("a + b", "a * b")},
        "stale": {"patch": PATCH.replace("a - b", "a / b")},
    }
    file.write_text("\n".join(json.dumps(row | change | {"instance_id": name}) for name, change in changes.items()))
    with pytest.warns(UserWarning, match="left out") as caught:
        assert make("swegym", file, "whole").num_tasks == 1
    assert [str(one.message).split(":")[0].split()[2] for one in caught] == ["solved", "unsolved", "stale"]
    monkeypatch.delattr(workspace.Workspace, "run_tests")
    with pytest.warns(UserWarning, match="left out"):
        assert make("swegym", file.parent, "whole").num_tasks == 1


def test_the_hosts_packages_are_out_of_sight(env):
    folders = [*Path(sys.base_prefix).glob("lib/python3*/*-packages"), *Path("/usr/lib").glob("python3*/*-packages")]
    assert any(any(folder.iterdir()) for folder in folders)
    assert env.step(f"shell find {' '.join(map(str, folders))} -mindepth 1")[0] == "Exit status 0."


def test_a_tree_that_outgrows_its_limit_ends_the_episode(env, monkeypatch):
    monkeypatch.setattr(workspace, "DISK_BYTES", 2**20)
    env.reset(seed=0)
    assert not env.step("shell head -c 700000 /dev/zero > first")[2]
    assert env.step("shell head -c 700000 /dev/zero > second")[1:3] == (0, True)


def test_code_that_hangs_the_tests_loses(env, monkeypatch):
    monkeypatch.setattr(workspace, "GRADING_SECONDS", 2)
    env.reset(seed=0)
    env.step("create calc/__init__.py\nimport time; time.sleep(30)")
    assert env.step("submit")[:3] == ("No test counts, since the tests took over 2 seconds.", 0, True)


def test_links_and_git_settings_do_not_reach_the_host(env, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir(mode=0o500 if os.geteuid() == 0 else 0o700)
    (outside / "file").write_text("a - b")
    env.step(f"shell ln -s {outside} calc/out; git config core.fsmonitor 'touch {outside}/ran'; chmod 0 tests")
    assert not env.step("view calc/out/file")[4]["valid"]
    assert not env.step(FIX.replace("__init__.py", "out/file"))[4]["valid"]
    env.step("create calc/out/file\nchanged")
    env.step("submit")
    env.reset(seed=0)
    env.step(f"shell ln -s {outside} out; chmod 0 tests")
    env.close()
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"file": "a - b"}
    assert not list((tmp_path / "tmp").iterdir())


def test_a_killed_workers_tree_is_removed_and_a_live_one_stays(env, tmp_path):
    (live,) = (tmp_path / "tmp").iterdir()
    code = f"import arl_envs, os; (e := arl_envs.make('swegym', {str(tmp_path)!r})).reset(seed=0); os._exit(0)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT / "envs")}, check=True)
    assert len(list((tmp_path / "tmp").iterdir())) == 2
    make("swegym", tmp_path)
    assert list((tmp_path / "tmp").iterdir()) == [live]


def test_an_sdist_runs_only_if_its_hash_is_right(write, tmp_path_factory, tmp_path):
    with pytest.raises(SetupError, match="DO NOT MATCH"):
        make("swegym", write(sdist="calc==1.0", sdist_sha256="0" * 64))
    assert not (tmp_path / "built").exists()
    root, _ = site(tmp_path_factory.getbasetemp())
    digest = hashlib.sha256((root / "calc-1.0.tar.gz").read_bytes()).hexdigest()
    killed = root / f"home/cache/swegym/tree-{digest}.draft-killed"
    killed.mkdir()
    with make("swegym", write(sdist="calc==1.0", sdist_sha256=digest)) as env:
        assert (tmp_path / "built").exists()
        assert not killed.exists()
        assert follow_expert(env, 0)[1] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_commit": "main"}, "line 1: base_commit"),
        ({"FAIL_TO_PASS": []}, "line 1: FAIL_TO_PASS"),
        ({"requirements": "other.txt"}, "other.txt is missing"),
        ({"python": "python0.1"}, "python0.1"),
        ({"test_patch": TEST_PATCH.replace("import add", "import other")}, "does not apply"),
    ],
)
def test_bad_instances_are_refused(write, changes, message):
    with pytest.raises(SetupError, match=message):
        make("swegym", write(**changes))


@needs_data
@pytest.mark.slow
@pytest.mark.filterwarnings("error:The instance")
@pytest.mark.parametrize("split", ["train", "test"])
def test_each_sample_fails_before_its_patch_and_passes_after(split, tmp_path_factory, monkeypatch):
    """Installs the samples' packages with pip."""
    monkeypatch.setenv("ARL_HOME", str(tmp_path_factory.getbasetemp() / "samples"))
    data = DATA / "swe_gym"
    rows = {row["instance_id"]: row for row in map(json.loads, (data / "instances.jsonl").read_bytes().splitlines())}
    with make("swegym", data, split) as env:
        for task in range(env.num_tasks):
            row = rows[env.reset(seed=task)[1]["state"].split()[0]]
            passing = len(row["PASS_TO_PASS"])
            failing = len(row["FAIL_TO_PASS"])
            assert env.step("submit")[:2] == (f"{passing} of {passing + failing} tests pass.", 0)
            assert follow_expert(env, task)[1] == 1
