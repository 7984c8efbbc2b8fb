"""Checks a config, builds the run's parts, and hands them to the loop."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch

from arl_trainer.collect.tasks import every_source
from arl_trainer.config.schema import Config
from arl_trainer.core.ranks import BASE_TIMEOUT, Ranks
from arl_trainer.env_pool.pool import call_timeout
from arl_trainer.launch import preflight, self_test, variables
from arl_trainer.launch.heap import keep_freed_memory
from arl_trainer.models.pretrained import Pretrained
from arl_trainer.runs.folder import RunFolder
from arl_trainer.runs.run import Run
from arl_trainer.training.inputs import check_split_is_unchanged
from arl_trainer.training.loop import run_training
from arl_trainer.training.parts import assembled, open_engine, open_player

LONGEST_TIMEOUT = timedelta(days=20)  # the libraries count milliseconds in 32 bits


def train(config: Config) -> Path:
    """Run or resume training, and return the run folder. Every rank calls this."""
    config, pretrained, ranks = checked(config)
    folder = RunFolder(Path(config.run.dir))
    folder.check(config)
    check_split_is_unchanged(config, folder.checkpoints.recorded_inputs())
    with open_player(config, pretrained, ranks) as player:
        preflight.check_tasks(player, config)
        preflight.load_side_models(config, ranks.device)
        self_test.check_kernels(config, pretrained, ranks.device)
        with (
            ranks.connected(),
            open_engine(config, pretrained, ranks) as engine,
            assembled(config, pretrained, ranks, player, engine) as parts,
            Run.opened(config, folder, ranks) as run,
        ):
            run_training(run, parts)
            run.finish(parts)
    return folder.path


def checked(config: Config) -> tuple[Config, Pretrained, Ranks]:
    variables.set_defaults(config.learner)
    ranks = replace(Ranks.from_environment(), timeout=_longest_wait(config))
    if ranks.device.type == "cpu":
        keep_freed_memory()
    else:  # now, or the checks would leave each rank's CUDA context on the first card
        torch.cuda.set_device(ranks.device)
    return *preflight.check(config, ranks), ranks


def _longest_wait(config: Config) -> timedelta:
    """A rank that has played its episodes waits for the slowest, whose every call may take its whole time limit."""
    if config.run.timeout_minutes is not None:
        return min(LONGEST_TIMEOUT, timedelta(minutes=config.run.timeout_minutes))
    episodes = [
        (source.max_turns + 1) * call_timeout(source.env.name, config.env.timeout) for source in every_source(config)
    ]
    with_a_retry = 2 * max(episodes) + config.run.outage_seconds
    return BASE_TIMEOUT + timedelta(seconds=min(with_a_retry, LONGEST_TIMEOUT.total_seconds()))
