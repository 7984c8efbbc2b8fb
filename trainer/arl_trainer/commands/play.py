"""`arl play`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import replace as changed
from pathlib import Path
from typing import TYPE_CHECKING

from arl_trainer.collect.strata import Strategist
from arl_trainer.collect.tasks import evaluation_tasks
from arl_trainer.config.files import replace
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.env_pool.pool import EnvPool, Limits, declared
from arl_trainer.evaluation.subject import WEIGHTS_HELP, is_config, is_run, is_set, of_config, of_run, settings
from arl_trainer.rollout.game import Assignment
from arl_trainer.rollout.player import Player

if TYPE_CHECKING:
    from arl_trainer.collect.collector import Collector

_NO_MODEL = "-"


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "arl play",
        usage="%(prog)s TARGET [--by person|expert|model] [--task N] [--weights WHICH] [--section.key value ...]",
        description="Play a test task, and see each prompt exactly as the model would. It takes train's flags too.",
        allow_abbrev=False,
    )
    parser.add_argument("target", help="an environment, a recipe, a TOML file or a run folder")
    parser.add_argument("--by", choices=("person", "expert", "model"), default="person", help="who moves")
    parser.add_argument("--task", type=int, default=0, metavar="N", help="add --eval.split train for a training task")
    parser.add_argument("--weights", metavar="WHICH", help=WEIGHTS_HELP)
    if arguments[:1] and arguments[0].startswith("--") and "--help" not in arguments:
        raise UsageError("Name an environment, a config or a run folder first, and the flags after it.")
    given, flags = parser.parse_known_args(arguments)
    if given.task < 0:
        raise UsageError(f"--task is {given.task}, but tasks count from 0.")
    if given.weights is not None and given.by != "model":
        raise UsageError("--weights chooses the model that plays. Pass --by model.")
    source = given.target if is_run(given.target) or is_config(given.target) else None
    if source is None:
        if Path(given.target).is_dir() and "/" in given.target:
            raise UsageError(f"{given.target} is not a run folder. For a model, pass it as --model.name.")
        declared(given.target, "tools")  # a wrong name is reported at once
        if given.by == "model" and not is_set(flags, "model.name"):
            raise UsageError("No model is named. Pass --model.name NAME, or play a config or a run folder.")
        flags = [f"--env.name={given.target}", f"--model.name={_NO_MODEL}", *flags]
    if given.by == "model":
        _watch_model(source, flags, given)
    else:
        _play_without_weights(settings(source, flags), given)


def _watch_model(source: str | None, flags: list[str], given: Namespace) -> None:
    from arl_trainer.evaluation.opening import open_policy
    from arl_trainer.evaluation.showing import show

    run = source is not None and is_run(source)
    subject = of_run(given.target, flags, given.weights) if run else of_config(source, flags, given.weights)
    with open_policy(subject) as collector:
        config, player = collector.config, collector.player
        assignment = _assignment(config, player.pool, given.task)
        if config.algorithm.writes_strategies:
            assignment = _with_strategy(collector, assignment)
        show(player, player.policy(collector.engine, config.eval.temperature), assignment)


def _with_strategy(collector: "Collector", assignment: Assignment) -> Assignment:
    config, player = collector.config, collector.player
    assert config.rollout.max_context is not None
    policy = player.policy(collector.engine, config.eval.temperature, config.algorithm.strategy_tokens)
    strategist = Strategist(chat=player.chat, policy=policy, max_context=config.rollout.max_context)
    (written,) = strategist.write(player.look([assignment]), 1)
    return changed(assignment, strategy=written[0].action) if written else assignment


def _play_without_weights(config: Config, given: Namespace) -> None:
    import torch

    from arl_trainer.evaluation.showing import expert, person, plain_chat, show
    from arl_trainer.launch import preflight
    from arl_trainer.models.pretrained import Pretrained
    from arl_trainer.rollout.chat import Chat

    if has_model := config.model.name != _NO_MODEL:
        pretrained = Pretrained.open(config.model.name)
        config = preflight.resolve(config, pretrained, torch.device("cpu"))
        chat = Chat(pretrained.tokenizer, config.model.template_kwargs, pretrained.stop_ids)
    else:
        print("No model is named, so the messages are shown in a plain frame. --model.name gives a model's own.")
        config, chat = replace(config, "rollout", max_context=2**31), plain_chat()
    with closing(EnvPool(Limits(workers=config.env.workers, timeout=config.env.timeout))) as pool:
        assignment = _assignment(config, pool, given.task)
        traits = pool.traits(assignment.env)
        if given.by == "expert" and not traits.has_expert:
            raise UsageError(f"{assignment.env.name} has no expert(). Add the method, or pass --by person.")
        if given.by == "person":
            calls = ' Write a tool call as {"name": "...", "arguments": {...}}.' * bool(traits.tools)
            print(f"Type the bare action, and the reply is written around it.{calls} Ctrl-D stops.")
        mover = (expert if given.by == "expert" else person)(chat)
        show(Player(config, chat, pool), mover, assignment, counts_tokens=has_model)


def _assignment(config: Config, pool: EnvPool, task: int) -> Assignment:
    """With the sampling seed that an evaluation gives this task, if it plays it."""
    planned = evaluation_tasks(config, pool)
    if task >= (count := pool.traits(planned[0].env).num_tasks):
        raise UsageError(f"--task is {task}, but the {config.eval.split} split has tasks 0 to {count - 1}.")
    return next((one for one in planned if one.task == task), changed(planned[0], task=task))
