"""One episode's tree. The host makes and removes the folder, and leaves what is in it to the sandbox."""

import contextlib
import json
import os
import re
import secrets
import shutil
import stat
import subprocess
import tempfile
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from arl_envs.sandbox import Limits, Result, Sandbox, SandboxError
from arl_envs.sandbox.runner import KILLED, SYSTEM_PATH
from arl_envs.swegym.instances import Instance
from arl_envs.swegym.prepare import Prepared
from arl_envs.swegym.verdict import Observed, parse_report

GRADING_SECONDS = 600
DISK_BYTES = 2**29
_INSIDE = Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
_WITNESS = Path(__file__).with_name("witness.py").read_text(encoding="utf-8")
_WORDS = ("with", "empty", "default", "nested", "value", "twice", "invalid", "missing", "input", "again", "mixed")
_PREFIX = "arl-swegym-"
_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "1",  # bytecode would hide an edit of the same size within the same second
    # moto's tests need a region and some credentials, and must not wait for a metadata service.
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class DiskFull(Exception):
    """The tree has outgrown its limit."""


class Workspace:
    """A temporary copy of an instance's starting tree. `close` removes it, and so does garbage collection."""

    def __init__(self, sandbox_kind: str, prepared: Prepared, timeout: int) -> None:
        self._starting_tree = str(prepared.tree)
        self._python = str(prepared.venv / "bin/python")
        sandbox = partial(
            Sandbox,
            sandbox_kind,
            readable=(prepared.tree, prepared.venv, prepared.base_python),
            hidden=prepared.hidden,
            variables=_VARIABLES | {"PATH": f"{prepared.venv}/bin:{SYSTEM_PATH}"},
        )
        limits = Limits(memory=2**32, disk=DISK_BYTES, checked_out=prepared.tree_bytes, processes=256)
        self._shell_sandbox = sandbox(replace(limits, seconds=timeout, output=2**17))
        self._tool_sandbox = sandbox(replace(limits, seconds=GRADING_SECONDS, output=2**24))

        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.close = weakref.finalize(self, _remove, folder, _lock(folder))
        self._tree = folder / "tree"
        self._tree.mkdir()
        self._must_succeed("restore")

    def shell(self, script: str) -> Result:
        # The script comes on standard input, since an argument's length is limited.
        launch = 'export PYTHONPATH="$PWD:$PWD/src"; script=$(cat); exec 2>&1; eval "$script"'
        result = self._shell_sandbox.run(["bash", "-c", launch], stdin=script, folder=self._tree)
        if result.exceeded == "disk":
            raise DiskFull
        return result

    def tool(self, operation: str, **arguments: Any) -> tuple[bool, Any]:
        """Call a function of inside.py. Returns whether it succeeded, and its value or its complaint."""
        result = self._run_python(_INSIDE, [operation, arguments])
        if result.exceeded == "disk":
            raise DiskFull
        if result.timed_out:
            raise TimeoutError(f"The workspace's {operation} took over {self._tool_sandbox.limits.seconds} seconds.")
        if result.status or not result.stdout:
            raise SandboxError(f"The workspace's {operation} ended with status {result.status}: {result.stderr[-999:]}")
        succeeded, value = json.loads(result.stdout)
        return succeeded, value

    def state(self) -> str:
        """A digest of the differences from the starting tree."""
        return self._must_succeed("state")

    def run_tests(self, instance: Instance) -> Observed:
        """Run the hidden tests on the source as it stands. The tree then holds them, so the episode cannot go on."""
        patches = {"patch": instance.patch, "test_patch": instance.test_patch}
        control = _control_test_name(instance)
        self._must_succeed("rebuild", **patches, control=control, files=_files_of(instance.to_fix))
        fingerprints = self._must_succeed("fingerprints", **patches)

        key = secrets.token_hex(16)
        request = {"key": key, "files": _files_of(instance.tests), "test_files": list(fingerprints)}
        result = self._run_python(_WITNESS, request)
        if result.status == KILLED and not result.exceeded and not result.timed_out:
            result = self._run_python(_WITNESS, request)  # the host may have run out of memory
        if result.timed_out:
            return Observed(cut_short=f"the tests took over {self._tool_sandbox.limits.seconds:g} seconds")
        if result.exceeded:
            return Observed(cut_short=f"the tests took too much {result.exceeded}")

        run = parse_report(result.stdout, key, control)
        succeeded, after = self.tool("fingerprints", start=self._starting_tree, **patches)
        if not succeeded:
            after = {}
        written = {f"the file {name}" for name, before in fingerprints.items() if after.get(name) != before}
        return replace(run, changes=run.changes | written)

    def _must_succeed(self, operation: str, **arguments: Any) -> Any:
        """Call a function of inside.py that takes the starting tree, and return its value."""
        succeeded, value = self.tool(operation, start=self._starting_tree, **arguments)
        if not succeeded:
            raise SandboxError(f"The workspace's {operation} failed: {value}")
        return value

    def _run_python(self, program: str, request: Any) -> Result:
        command = [self._python, "-IB", "-c", program]
        return self._tool_sandbox.run(command, stdin=json.dumps(request), folder=self._tree)


def _control_test_name(instance: Instance) -> str:
    """A random name for the added test that must fail. It reads like a neighbour of the tests to fix."""
    test_name = instance.to_fix[0].rpartition("::")[2]
    stem = re.sub(r"\W.*", "", test_name)  # without its parameters
    if not stem.startswith("test"):
        stem = "test"
    return "_".join([stem, *secrets.SystemRandom().sample(_WORDS, 3)])


def _files_of(tests: tuple[str, ...]) -> list[str]:
    return sorted({test.partition("::")[0] for test in tests})


def remove_abandoned_workspaces() -> None:
    """Remove the trees of this user's workers that were killed. A live worker holds its folder's lock."""
    for tree in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/tree"):
        folder = tree.parent
        with contextlib.suppress(OSError):  # which includes a lock that is held
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                _remove(folder, _lock(folder))


def _lock(folder: Path) -> BaseFileLock:
    lock = FileLock(folder / "lock", thread_local=False)  # any thread may close a workspace
    lock.acquire(blocking=False)
    return lock


def _remove(folder: Path, lock: BaseFileLock) -> None:
    """Nothing runs in the tree by now, and neither program follows the links in it. Both cope with any depth."""
    tree = folder / "tree"
    try:
        if subprocess.run(["rm", "-rf", tree], stderr=subprocess.DEVNULL).returncode:
            subprocess.run(["chmod", "-R", "u+rwX", folder], check=False)
            subprocess.run(["rm", "-rf", tree], check=True)
    finally:
        lock.release()
    shutil.rmtree(folder, ignore_errors=True)  # the lock's file goes last, so that no one else removes the tree too
