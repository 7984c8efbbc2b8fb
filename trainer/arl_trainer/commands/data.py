"""`arl data`."""

from argparse import ArgumentParser

from arl_envs.datasets import fetch
from arl_envs.errors import SetupError
from arl_trainer.core.errors import UsageError


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("arl data", description="Fetch an environment's full data from its publisher.")
    parser.add_argument("name", help="a built-in environment")
    parser.add_argument("--dir", help="where to put it. By default NAME in $ARL_HOME or ~/.cache/arl, where it is read")
    given = parser.parse_args(arguments)
    try:
        fetch(given.name, given.dir)
    except SetupError as error:
        raise UsageError(str(error)) from None
