"""Installs outside the checkout. The new environment borrows this one's dependencies, to save their download."""

import os
import site
import subprocess
import sys
import tomllib
import venv
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from arl_trainer.commands.doctor import PINS
from tests.support.cases import ROOT
from tests.support.runs import flags, metrics
from tests.support.tiny import save_tiny_model

pytestmark = [pytest.mark.heavy, pytest.mark.no_gpu]
SLOW = pytest.mark.slow


def run(*command, cwd, **variables):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_each_library_that_we_reach_into_is_capped_at_the_tested_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = chain(project["dependencies"], *project["optional-dependencies"].values())
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, listed)}
    for name in PINS.keys() - {"triton"}:  # torch pins that
        major, minor, *_ = Version(PINS[name]).release
        assert PINS[name] in allowed[name]
        assert f"{major}.{minor + 1}" not in allowed[name]


@pytest.mark.parametrize(
    ("source", "compiler", "kernel"),
    [
        ("wheel", True, "the C++ kernel"),
        pytest.param("git", True, "the C++ kernel", marks=SLOW),
        pytest.param("git", False, "the slower torch kernels", marks=SLOW),
    ],
)
def test_an_install_trains_and_says_on_which_kernel(tmp_path, source, compiler, kernel):
    venv.create(tmp_path / "env", symlinks=True)
    programs, (packages,) = tmp_path / "env" / "bin", (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])  # the checkout's own .pth is not followed
    pip, plain = (programs / "python", "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-cache-dir")
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # through an sdist, so that a file missing from it shows
        script = f"from setuptools import build_meta; build_meta.build_sdist({str(tmp_path)!r})"
        run(sys.executable, "-c", script, cwd=ROOT)
        run(*pip, "wheel", *plain, *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    compilers = {} if compiler else dict.fromkeys(("CC", "CXX"), str(tmp_path / "absent"))
    run(*pip, "install", "--ignore-installed", *plain, wanted, cwd=tmp_path, **compilers)
    assert {path.name.partition("-")[0] for path in packages.glob("*/")} == {"arl_kernels", "arl_envs", "arl_trainer"}

    output = run(
        programs / "arl", "train", "quickstart", *flags(save_tiny_model(tmp_path / "tiny"), "run"), cwd=tmp_path
    )
    assert kernel in output
    assert len(metrics(tmp_path / "run")) == 3
    run(programs / "arl", "report", "run", cwd=tmp_path)
    assert Path(
        run(programs / "python", "-c", "import arl_trainer as a; print(a.__file__)", cwd=tmp_path)
    ).is_relative_to(packages)
