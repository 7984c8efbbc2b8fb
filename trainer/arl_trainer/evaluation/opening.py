"""Builds the parts that let a subject's policy play, and no learner."""

from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError

import torch
from torch.distributed.checkpoint import CheckpointException

from arl_trainer.collect.collector import Collector
from arl_trainer.collect.tasks import evaluation_tasks
from arl_trainer.config.files import replace
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.evaluation.checkpoints import load_policy
from arl_trainer.evaluation.subject import Subject
from arl_trainer.launch import job
from arl_trainer.rollout.player import Player
from arl_trainer.runs.pickles import data_only
from arl_trainer.runs.resuming import last_line
from arl_trainer.training.parts import open_engine, open_player


@contextmanager
def open_policy(subject: Subject) -> Iterator[Collector]:
    config = subject.config
    if subject.checkpoint is None:  # so that the learner's packages need not be installed
        config = replace(config, "learner", backend="transformers", lora_rank=0)
    config, pretrained, ranks = job.checked(config)
    if subject.checkpoint and config.learner.backend == "megatron" and not _megatron_can_run():
        raise UsageError("Megatron reads its checkpoints only on a GPU. Pass --weights best or final, or use one.")
    with open_player(config, pretrained, ranks) as player:
        _check_first_task(player, config)
        with ranks.connected(), open_engine(config, pretrained, ranks) as engine:
            if subject.checkpoint is not None:
                try:
                    with data_only():
                        load_policy(engine, subject.checkpoint, config, pretrained, ranks.device)
                except (CheckpointException, OSError, UnpicklingError) as error:
                    raise UsageError(
                        f"{subject.checkpoint} cannot be read ({last_line(error)}). "
                        "If the run has just replaced it, try again. Otherwise pass other --weights."
                    ) from None
            yield Collector(config=config, ranks=ranks, engine=engine, player=player, model_context=pretrained.context)


def _megatron_can_run() -> bool:
    try:
        torch.cuda.current_device()  # Megatron puts its tensors there
    except (AssertionError, RuntimeError):
        return False
    return True


def _check_first_task(player: Player, config: Config) -> None:
    (game,) = player.look_with_retries(evaluation_tasks(config, player.pool)[:1])
    if game.failure:
        raise UsageError(f"The environment fails on task {game.assignment.task}:\n{game.failure.message}")
