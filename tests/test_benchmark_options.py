"""`pytest benchmarks/` on a loss of the user's own."""

import json

import pytest
import torch
from _pytest.config.argparsing import Parser

from benchmarks import options
from benchmarks.problem import Problem, Shape
from tests.support.processes import python


def parsed(*arguments):
    parser = Parser(_ispytest=True)
    options.add_to(parser)
    return parser.parse(arguments)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--shape", "1024x576", "TOKENSxWIDTHxVOCAB"),
        ("--shape", "0x8x100", "at least 1 token"),
        ("--dtype", "int8", "not one of float32"),
        ("--terms", "entropy,gae", "'gae' is no term"),
        ("--action-share", "25", "pass 0.25"),
        ("--action-share", "nan", "no share"),
        ("--action-share", "a quarter", "no share"),
        ("--repeats", "0", "1 or more"),
    ],
)
def test_a_bad_value_is_named(option, value, message):
    with pytest.raises(pytest.UsageError, match=f"{option}: .*{message}"):
        parsed(option, value)


@pytest.mark.parametrize(("tokens", "share", "actions"), [(333, 0.3, 100), (130, 1.0, 130), (5, 0.01, 1)])
def test_the_share_picks_distinct_tokens(tokens, share, actions):
    places = Problem(Shape(tokens, 4, 9, torch.float32, action_share=share)).action_places.tolist()
    assert len(set(places)) == actions
    assert set(places) <= set(range(tokens))


@pytest.mark.slow
def test_the_table_and_the_plot_name_the_users_loss(tmp_path):
    own = "--shape=150x32x500", "--dtype=fp32", "--terms=kl,entropy", "--action-share=0.5", "--repeats=1"
    python("-m", "pytest", "benchmarks/", *own, "--results", tmp_path)
    stem = "throughput-150x32x500-float32-entropy-kl-actions0.5"
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{stem}.{kind}" for kind in ("json", "md", "png")]
    page = (tmp_path / f"{stem}.md").read_text()
    assert "150 tokens, H 32, V 500, float32, GSPO + entropy bonus + KL penalty, 50% action tokens" in page
    assert "| contender | ms | peak MiB |" in page
    rows = json.loads((tmp_path / f"{stem}.json").read_text())["rows"]
    assert all(row["ms"] > 0 and row["peak MiB"] >= 0 for row in rows)
