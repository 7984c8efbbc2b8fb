"""One episode's tree. The host makes and removes the folder, and leaves what is in it to the sandbox."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import signal
import subprocess
import tempfile
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from arl_envs.sandbox import Limits, Result, Sandbox, SandboxError
from arl_envs.swegym.instances import Instance
from arl_envs.swegym.prepare import Prepared
from arl_envs.swegym.verdict import Observed, observed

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


class Overfull(Exception):
    """The tree has outgrown its limit."""


class Workspace:
    def __init__(self, kind: str, prepared: Prepared, timeout: int) -> None:
        self._start, self._python = str(prepared.tree), str(prepared.venv / "bin/python")
        readable = prepared.tree, prepared.venv, prepared.base_python
        variables = _VARIABLES | {"PATH": f"{prepared.venv}/bin:/usr/local/bin:/usr/bin:/bin"}
        limits = Limits(memory=2**32, disk=DISK_BYTES, checked_out=prepared.tree_bytes, processes=256)
        sandbox = partial(Sandbox, kind, readable=readable, hidden=prepared.hidden, variables=variables)
        self._shell = sandbox(replace(limits, seconds=timeout, output=2**17))
        self._tools = sandbox(replace(limits, seconds=GRADING_SECONDS, output=2**24))
        private = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = os.open(private, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)  # held while this process lives, which tells `sweep` to stay away
        self.close = weakref.finalize(self, _remove, private, lock)
        self._tree = private / "tree"
        self._tree.mkdir()
        self.on_tree("restore")

    def shell(self, script: str) -> Result:
        # The script comes on standard input, since an argument's length is limited.
        launch = 'export PYTHONPATH="$PWD:$PWD/src"; script=$(cat); exec 2>&1; eval "$script"'
        result = self._shell.run(["bash", "-c", launch], stdin=script, folder=self._tree)
        if result.exceeded == "disk":
            raise Overfull
        return result

    def tool(self, operation: str, **arguments: Any) -> tuple[bool, Any]:
        """Whether a function of inside.py succeeded, and its value or its complaint."""
        result = self._python_run(_INSIDE, [operation, arguments])
        if result.exceeded == "disk":
            raise Overfull
        if result.timed_out:
            raise TimeoutError(f"The workspace's {operation} took over {self._tools.limits.seconds} seconds.")
        if result.status or not result.stdout:
            raise SandboxError(f"The workspace's {operation} ended with status {result.status}: {result.stderr[-999:]}")
        done, value = json.loads(result.stdout)
        return done, value

    def on_tree(self, operation: str, **arguments: Any) -> Any:
        """Runs an operation that compares with the starting tree, and that must succeed."""
        done, value = self.tool(operation, start=self._start, **arguments)
        if not done:
            raise SandboxError(f"The workspace's {operation} failed: {value}")
        return value

    def run_tests(self, instance: Instance) -> Observed:
        """Run the hidden tests on the source as it stands. The tree then holds them, so the episode cannot go on."""
        patches = {"patch": instance.patch, "test_patch": instance.test_patch}
        key, control = secrets.token_hex(16), _control_name(instance)
        self.on_tree("rebuild", **patches, control=control, files=_files_of(instance.to_fix))
        seals = self.on_tree("seals", **patches)
        request = {"key": key, "files": _files_of(instance.tests), "test_files": list(seals)}
        result = self._python_run(_WITNESS, request)
        if result.status == 128 + signal.SIGKILL and not (result.exceeded or result.timed_out):
            result = self._python_run(_WITNESS, request)  # the host may have run out of memory
        if result.timed_out:
            return Observed(cut_short=f"the tests took over {self._tools.limits.seconds:g} seconds")
        if result.exceeded:
            return Observed(cut_short=f"the tests took too much {result.exceeded}")
        run = observed(result.stdout, key, control)
        readable, after = self.tool("seals", start=self._start, **patches)
        written = {f"the file {name}" for name, seal in seals.items() if not readable or after.get(name) != seal}
        return replace(run, changes=run.changes | written)

    def _python_run(self, program: str, request: Any) -> Result:
        return self._tools.run([self._python, "-IB", "-c", program], stdin=json.dumps(request), folder=self._tree)


def _control_name(instance: Instance) -> str:
    """It reads like a neighbour of the tests to fix."""
    stem = re.sub(r"\W.*", "", instance.to_fix[0].rpartition("::")[2])
    words = secrets.SystemRandom().sample(_WORDS, 3)
    return "_".join([stem if stem.startswith("test") else "test", *words])


def _files_of(tests: tuple[str, ...]) -> list[str]:
    return sorted({test.partition("::")[0] for test in tests})


def sweep() -> None:
    """Remove the trees of workers that were killed."""
    for tree in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/tree"):
        with contextlib.suppress(OSError):
            lock = os.open(tree.parent, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.geteuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(tree.parent, os.dup(lock))
            finally:
                os.close(lock)


def _remove(private: Path, lock: int) -> None:
    """Nothing runs in the tree by now, and neither program follows the links in it. Both cope with any depth."""
    try:
        if subprocess.run(["rm", "-rf", private], stderr=subprocess.DEVNULL).returncode:
            subprocess.run(["chmod", "-R", "u+rwX", private], check=False)
            subprocess.run(["rm", "-rf", private], check=True)
    finally:
        os.close(lock)
