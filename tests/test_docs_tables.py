"""The settings that docs/from-verl-and-trl.md translates must exist, here and in TRL."""

import dataclasses
import re
import tomllib

from arl_trainer.config.schema import KEYS, Config
from tests.support.cases import ROOT

PAGE = (ROOT / "docs" / "from-verl-and-trl.md").read_text()
COLUMNS = ("verl", "TRL", "Here", "Difference")


def names_in(column):
    """The first word of each code span, in that column of the tables under "Settings"."""
    section = PAGE.partition("\n## Settings\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    assert all(len(row) == len(COLUMNS) for row in rows)
    cells = [row[COLUMNS.index(column)] for row in rows]
    names = set(re.findall(r"`([\w.]+)[^`]*`", " ".join(cells)))
    assert names
    return names


def test_each_key_of_ours_exists():
    assert names_in("Here") - set(KEYS) == set()


def test_each_trl_name_is_a_field_of_its_config():
    from trl import GRPOConfig

    fields = {field.name for field in dataclasses.fields(GRPOConfig)}
    assert names_in("TRL") - fields == set()


def test_the_example_is_a_valid_config():
    example = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
    config = Config.model_validate(tomllib.loads(example))
    assert config.algorithm.preset == "grpo"
