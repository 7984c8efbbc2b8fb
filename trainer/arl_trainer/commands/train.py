"""`arl train`."""

import textwrap

from arl_trainer.config.files import load_config, recipes
from arl_trainer.config.reference import as_help
from arl_trainer.core.errors import UsageError

USAGE = """\
usage: arl train CONFIG [--smoke] [--section.key value ...]

Trains an agent, or resumes the run if its folder exists. CONFIG is a TOML file or a shipped recipe's name.
For several ranks: torchrun --nproc-per-node N trainer/main.py CONFIG ...
--smoke runs two steps and a resume in a temporary folder, and reports what ran.
"""


def main(arguments: list[str]) -> None:
    if "-h" in arguments or "--help" in arguments:
        print(USAGE, textwrap.fill(f"Recipes: {', '.join(recipes())}", 100), "", as_help(), sep="\n")
        return
    is_smoke_test = "--smoke" in arguments
    rest = [argument for argument in arguments if argument != "--smoke"]
    if not rest or rest[0].startswith("--"):
        raise UsageError(f"Name a TOML file or a recipe first. The recipes are: {', '.join(recipes())}.")
    source, *flags = rest
    config = load_config(source, flags, resuming=not is_smoke_test)

    from arl_trainer.launch import job, smoke

    if is_smoke_test:
        smoke.run(config)
    else:
        job.train(config)
