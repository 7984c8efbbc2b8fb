"""Lists the names and defaults that the user docs show, one fact a line.

`python -m tests.surface > tests/data/surface.txt` records those of a release.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
from typing import Literal, get_args, get_origin

from arl_envs import registry
from arl_trainer import cli
from arl_trainer.algorithms import plugins
from arl_trainer.config import algorithm, schema, sections
from arl_trainer.config.files import recipes
from arl_trainer.config.presets import PRESETS

ADAPTERS = [f"arl_kernels.adapters.{name}" for name in ("hf", "megatron", "trl")]


def surface():
    for module in map(importlib.import_module, ("arl_kernels", "arl_envs", "arl_trainer", *ADAPTERS)):
        own = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            yield from _signature(f"{module.__name__}.{name}", getattr(module, name))
    for name in registry.BUILTIN:
        yield from _signature(f"environment {name}", registry.find(name), ordered=False)
    for view in (plugins.EpisodeView, plugins.TurnView):
        yield from (f"{view.__name__}.{field.name}" for field in dataclasses.fields(view))
    for key, field in schema.KEYS.items():
        yield f"key {key}" + ("" if field.is_required() else f" = {field.default!r}")
        yield from (
            f"key {key} takes {one}" for one in get_args(field.annotation) if get_origin(field.annotation) is Literal
        )
    for table in (sections.MixedEnv, sections.Stage):
        yield from (f"{table.__name__} key {name}" for name in table.model_fields)
    named = {"preset": PRESETS, "recipe": recipes(), "filter": algorithm.FILTERS}
    named["estimator"] = algorithm.GROUP_ESTIMATORS + algorithm.TOKEN_ESTIMATORS
    yield from (f"{kind} {name}" for kind, names in named.items() for name in names)
    for command in cli.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
        flags = sorted(set(re.findall(r"(?<![\w-])--[a-z-]+(?![\w.-])", text.getvalue())) - {"--nproc-per-node"})
        yield from (f"arl {command} {flag}".strip() for flag in ("", *flags))


def name_in(line):
    """The key, flag, function or argument that a line is about."""
    return re.split(r" (?:=|at|takes) ", line)[0].split()[-1]


def _signature(name, value, *, ordered=True):
    yield name
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    for place, one in enumerate(inspect.signature(value).parameters.values()):
        position = f" at {place}" * (ordered and one.kind is one.POSITIONAL_OR_KEYWORD)
        yield f"{name}: {one.name}{position}" + ("" if one.default is one.empty else f" = {one.default!r}")


if __name__ == "__main__":
    print(*surface(), sep="\n")
