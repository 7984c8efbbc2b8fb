"""Recordings and sample data, which live outside the repository and may be absent."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = {
    "ARL_TEST_VECTORS": Path(os.environ.get("ARL_TEST_VECTORS", ROOT.parent / "shared" / "vectors")),
    "ARL_TEST_DATA": Path(os.environ.get("ARL_TEST_DATA", ROOT.parent / "shared" / "data")),
}
DATA = FOLDERS["ARL_TEST_DATA"]
ABSENT = [variable for variable, folder in FOLDERS.items() if not folder.is_dir()]


def needs(variable):
    """Marks a test that reads one of the folders. Without it a benchmark is skipped, and a test is deselected."""
    return pytest.mark.skipif(variable in ABSENT, reason=f"{FOLDERS[variable]} is absent. Set {variable} to run this.")


needs_data = needs("ARL_TEST_DATA")


def cases(variable, file, wanted=lambda case: True):
    """A pytest parameter for each line of a JSON Lines file in one of the folders."""
    if variable in ABSENT:
        return [pytest.param(None, marks=needs(variable))]
    lines = (FOLDERS[variable] / file).read_text(encoding="utf-8").splitlines()
    loaded = [json.loads(line) for line in lines if line.strip()]
    return [pytest.param(case, id=case.get("id", str(number))) for number, case in enumerate(loaded) if wanted(case)]
