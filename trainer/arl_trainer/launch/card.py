"""Refuses what this GPU cannot run, before the model loads."""

import torch

from arl_trainer.config.sections import LearnerConfig
from arl_trainer.core.errors import UsageError

AMPERE = 8  # a major compute capability


def check(learner: LearnerConfig, dtype: str, device: torch.device) -> None:
    """Raise a UsageError if the GPU lacks the dtype or the kernels."""
    card = torch.cuda.get_device_properties(device)
    if card.major >= AMPERE:
        return
    name = f"{card.name} (sm_{card.major}{card.minor})"
    if dtype == "bfloat16":
        raise UsageError(f"model.dtype is bfloat16, which {name} lacks. Pass --model.dtype float16, or float32.")
    if learner.kernels == "triton":
        raise UsageError(
            f"learner.kernels is triton, which needs sm_80 or later, and this is {name}. Pass --learner.kernels auto."
        )
