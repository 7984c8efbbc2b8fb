"""The episode: text commands on a copy of the repository, then hidden tests."""

import functools
import os
import re
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium

from arl_envs.errors import SetupError, require, require_integer
from arl_envs.resources import cache_folder, data_path
from arl_envs.sandbox import Sandbox, shorten
from arl_envs.swegym.checks import checked
from arl_envs.swegym.instances import Instance, load
from arl_envs.swegym.prepare import Prepared, prepare
from arl_envs.swegym.verdict import Baseline, gain, judged
from arl_envs.swegym.workspace import DISK_BYTES, GRADING_SECONDS, Overfull, Workspace, sweep

MOST_CHECKS = 8  # at one time, each of which may take 4 GiB
_OUTPUT_LENGTH = 8000
_COMMANDS = """\
shell COMMAND
  Runs bash in the repository. Only changes to the repository last to the next command. There is no network.
view PATH [FIRST [LAST]]
  Shows a file's numbered lines, or lists a folder.
create PATH
TEXT
  Writes a whole file.
edit PATH
<<<<<<< SEARCH
OLD TEXT
=======
NEW TEXT
>>>>>>> REPLACE
  Replaces text that occurs exactly once.
submit
  Ends the task. Changes to tests and to their configuration are discarded."""
_VIEW = re.compile(r"view +(.+?)(?: ([0-9]{1,9}))?(?: ([0-9]{1,9}))?")
_CREATE = re.compile(r"create ([^\n]+)(?:\n(.*))?", re.DOTALL)
_EDIT = re.compile(r"edit ([^\n]+)\n<{7} SEARCH\n(.+?)\n={7}\n(?:(.*)\n)?>{7} REPLACE", re.DOTALL)


class SweGym(gymnasium.Env[str, str]):
    takes_whole_data = True
    call_timeout = GRADING_SECONDS + 300
    instructions = f"Change the repository's code to resolve the issue. Give one command a turn:\n\n{_COMMANDS}"

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        split: str = "train",
        reward: str = "binary",
        timeout: int = 120,
        sandbox: str = "bubblewrap",
    ) -> None:
        require(reward in ("binary", "ratio"), "reward", reward, "binary or ratio")
        require_integer("timeout", timeout, 1, GRADING_SECONDS)
        Sandbox(sandbox)  # refuses before anything is downloaded
        if not shutil.which("git", path="/usr/local/bin:/usr/bin:/bin"):
            raise SetupError("swegym needs the system's git. Install it with `apt install git`.")
        path = data_path("swegym", data).absolute()
        self._tasks = _usable(load(path, split), path, cache_folder("swegym").absolute(), sandbox)
        self.num_tasks, self._pays_ratio = len(self._tasks), reward == "ratio"
        self._kind, self._timeout = sandbox, timeout
        self._workspace: Workspace | None = None
        sweep()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        task = (int(self.np_random.integers(self.num_tasks)) if seed is None else seed) % self.num_tasks
        self.close()
        self._instance, prepared, self._baseline = self._tasks[task]
        self._workspace = Workspace(self._kind, prepared, self._timeout)
        self._first_state = self._state = self._workspace.on_tree("state")
        return self._instance.statement, self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._workspace is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        try:
            if action.strip() == "submit":
                return self._submit(self._workspace)
            valid, observation = self._obey(self._workspace, action.strip())
            if valid and not action.lstrip().startswith("view"):
                self._state = self._workspace.on_tree("state")
        except Overfull:
            self.close()
            observation = f"The repository grew by more than {DISK_BYTES >> 20} MiB, which ends the task."
            return observation, 0.0, True, False, self._info() | {"valid": False, "success": False, "score": 0.0}
        observation = observation.encode(errors="replace").decode()  # a file's name may be any bytes
        return observation, 0.0, False, False, self._info() | {"valid": valid, "success": False, "score": 0.0}

    def expert(self) -> str:
        """Applies the instance's own patch to the untouched tree, and then submits."""
        if not self._instance.patch:
            raise SetupError(f"The instance {self._instance.name} has no patch, so there is no expert. Add the column.")
        if self._state != self._first_state:
            return "submit"
        return f"shell git apply <<'END_OF_PATCH'\n{self._instance.patch.removesuffix(chr(10))}\nEND_OF_PATCH"

    def close(self) -> None:
        if self._workspace:
            self._workspace.close()
        self._workspace = None

    def _obey(self, workspace: Workspace, action: str) -> tuple[bool, str]:
        if re.search("[\0\ud800-\udfff]", action):
            return False, "A command cannot hold NUL or broken Unicode."
        if re.match(r"shell\s", action):
            result = workspace.shell(action.removeprefix("shell"))
            ending = f"Stopped after {self._timeout} seconds." if result.timed_out else f"Exit status {result.status}."
            if result.exceeded:
                ending = result.stderr.strip()
            return True, f"{shorten(result.stdout.rstrip(), _OUTPUT_LENGTH)}\n{ending}".lstrip("\n")
        if match := _VIEW.fullmatch(action):
            return workspace.tool("view", path=match[1].strip(), first=int(match[2] or 1), last=int(match[3] or 0))
        if match := _CREATE.fullmatch(action):
            return workspace.tool("create", path=match[1].strip(), text=f"{match[2]}\n" if match[2] else "")
        if match := _EDIT.fullmatch(action):
            return workspace.tool("edit", path=match[1].strip(), old=match[2], new=match[3] or "")
        return False, f"That is not a command. The commands are:\n{_COMMANDS}"

    def _submit(self, workspace: Workspace) -> tuple[str, float, bool, bool, dict[str, Any]]:
        tests = self._instance.tests
        try:
            passed, objection = judged(workspace.run_tests(self._instance), self._baseline, tests)
        finally:
            self.close()  # the tree now holds the hidden tests
        won, score = passed == set(tests), gain(passed, self._baseline, tests)
        info = self._info() | {"valid": True, "success": won, "score": score}
        verdict = (
            f"No test counts, since {objection}." if objection else f"{len(passed)} of {len(set(tests))} tests pass."
        )
        return verdict, score if self._pays_ratio else float(won), True, False, info

    def _info(self) -> dict[str, Any]:
        instance = self._instance
        return {"task": instance.statement, "task_type": instance.repo, "state": f"{instance.name} {self._state}"}


@functools.cache
def _usable(
    instances: tuple[Instance, ...], data: Path, cache: Path, sandbox: str
) -> list[tuple[Instance, Prepared, Baseline]]:
    prepared = [prepare(instance, cache, data) for instance in instances]
    with ThreadPoolExecutor(min(MOST_CHECKS, len(os.sched_getaffinity(0)))) as threads:
        baselines = list(threads.map(functools.partial(checked, kind=sandbox, cache=cache), instances, prepared))
    tasks = list(zip(instances, prepared, baselines, strict=True))
    faults = [f"The instance {instance.name} is left out: {one.fault}." for instance, _, one in tasks if one.fault]
    if len(faults) == len(tasks):
        raise SetupError("\n".join([f"No instance of this split of {data} can be used.", *faults[:10]]))
    for fault in faults:
        warnings.warn(fault, stacklevel=1)
    return [(instance, files, baseline) for instance, files, baseline in tasks if not baseline.fault]
