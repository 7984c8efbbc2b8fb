"""Builds each instance's starting tree and Python environment once, in the cache. No model has touched these."""

import functools
import hashlib
import os
import shutil
import site
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from arl_envs.errors import SetupError
from arl_envs.sandbox.usage import folder_bytes
from arl_envs.swegym.instances import Instance

_PYTEST_NEEDS = {"_pytest", "pytest", "pluggy", "iniconfig", "packaging", "pygments", "tomli", "exceptiongroup"}
# With a fixed author and date, `git log` reads the same on every machine.
_COMMITTER = {
    "GIT_AUTHOR_NAME": "arl",
    "GIT_AUTHOR_EMAIL": "arl@localhost",
    "GIT_AUTHOR_DATE": "2000-01-01T00:00:00Z",
    "GIT_COMMITTER_NAME": "arl",
    "GIT_COMMITTER_EMAIL": "arl@localhost",
    "GIT_COMMITTER_DATE": "2000-01-01T00:00:00Z",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
}


@dataclass(frozen=True, slots=True)
class Prepared:
    """What the cache holds for one instance."""

    tree: Path
    venv: Path
    base_python: Path  # the installation that the venv links to
    hidden: tuple[Path, ...]  # from the agent, since they may hold the fix
    tree_bytes: int


@functools.cache
def prepare(instance: Instance, cache: Path, data: Path) -> Prepared:
    try:
        base, version = _interpreter(instance.python)
        requirements = instance.requirements.read_text("utf-8-sig")
        key = hashlib.sha256(f"{base} {version} {requirements}".encode()).hexdigest()
        venv = _build_once(cache / f"venv-{key[:16]}", lambda folder: _build_venv(instance, folder))
        tree = _build_once(cache / f"tree-{instance.digest}", lambda folder: _build_tree(instance, venv, folder))
    except (SetupError, OSError, UnicodeError, tarfile.TarError) as error:
        raise SetupError(f"The instance {instance.name} could not be prepared. {error}") from None
    hidden = (*_host_packages(Path(base)), *_installed_copies(tree, venv), cache, data)
    return Prepared(tree, venv, Path(base), hidden, folder_bytes(tree))


@functools.cache
def _host_packages(base: Path) -> list[Path]:
    """The host's folders of Python packages, any of which may hold a later release of the repository."""
    places = [Path(folder) for folder in site.getsitepackages()]
    for root in {base, Path("/usr"), Path("/usr/local")}:
        for pattern in ("lib*/python*/*-packages", "share/python-wheels", "pkgs", "envs", "src"):
            places += root.glob(pattern)
    return places


def _installed_copies(tree: Path, venv: Path) -> list[Path]:
    """The repository's own packages in the venv, where a requirement may have brought them."""
    init_files = [*tree.glob("*/__init__.py"), *tree.glob("src/*/__init__.py")]
    own_packages = {file.parent.name for file in init_files}
    copies: list[Path] = []
    for name in sorted(own_packages - _PYTEST_NEEDS):
        copies += venv.glob(f"lib/python*/site-packages/{name}")
    return copies


def _build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Build in place, since a venv cannot be moved. A marker beside the folder says that it is whole."""
    done = folder.with_suffix(".done")
    with FileLock(folder.with_suffix(".lock")):
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            _run("chmod", "-R", "u+w,a+rX", folder)  # under root, the sandbox reads it as another user
            done.touch()
    return folder


@functools.cache
def _interpreter(python: str) -> list[str]:
    """Its installation's folder, and its version."""
    return _run(python, "-c", "import sys; print(sys.base_prefix); print(sys.version_info[:3])").splitlines()


def _build_venv(instance: Instance, folder: Path) -> None:
    _run(instance.python, "-m", "venv", folder)
    _run(folder / "bin/python", "-I", "-m", "pip", "install", "-r", instance.requirements)
    if not (folder / "bin/pytest").exists():
        raise SetupError(f"{instance.requirements} does not install pytest. Add it.")


def _build_tree(instance: Instance, venv: Path, folder: Path) -> None:
    for stale in folder.parent.glob(f"{folder.name}.draft-*"):  # what a killed build left
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.draft-") as name:
        scratch = Path(name)
        tree = _unpack_sdist(instance, venv, scratch) if instance.sdist else _check_out(instance, scratch)
        tree.rename(folder)
    shutil.rmtree(folder / ".git", ignore_errors=True)  # the agent gets `git diff`, and no history
    git = functools.partial(_run, "git", cwd=folder, variables=_COMMITTER)
    git("init", "-q", "-b", "main")
    git("add", "-Af")
    git("-c", "gc.auto=0", "-c", "maintenance.auto=0", "commit", "-qm", "Start")
    git("repack", "-adq")


def _unpack_sdist(instance: Instance, venv: Path, scratch: Path) -> Path:
    # pip runs an sdist's build script to read its metadata. Given the hash, it checks that first.
    (scratch / "pin.txt").write_text(f"{instance.sdist} --hash=sha256:{instance.digest}\n")
    package = instance.sdist.partition("==")[0]
    options = ["--no-deps", "--no-binary", package, "--require-hashes", "-r", "pin.txt"]
    _run(venv / "bin/python", "-I", "-m", "pip", "download", *options, "-d", "download", cwd=scratch)
    with tarfile.open(next((scratch / "download").iterdir())) as archive:
        archive.extractall(scratch / "unpacked", filter="data")
    return next((scratch / "unpacked").iterdir())


def _check_out(instance: Instance, scratch: Path) -> Path:
    tree = scratch / "tree"
    url = f"https://github.com/{instance.repo}"
    _run("git", "init", "-q", tree)
    _run("git", "fetch", "-q", "--depth=1", url, instance.digest, cwd=tree, variables={"GIT_TERMINAL_PROMPT": "0"})
    _run("git", "-c", "core.autocrlf=false", "checkout", "-q", instance.digest, cwd=tree)
    return tree


def _run(*command: str | Path, cwd: Path | None = None, variables: dict[str, str] | None = None) -> str:
    # A git hook exports the first three, which would point git at the user's own repository.
    unwanted = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "PYTHONPATH"
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    result = subprocess.run(
        ["setpriv", "--pdeathsig", "KILL", *command],
        cwd=cwd,
        env=inherited | (variables or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        command_line = " ".join(map(str, command))
        output = result.stderr or result.stdout
        raise SetupError(f"`{command_line}` failed:\n{output[-1500:]}")
    return result.stdout
