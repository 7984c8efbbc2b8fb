"""Refuses what this GPU cannot run, before the model loads."""

import torch

from arl_trainer.config.sections import LearnerConfig
from arl_trainer.core.errors import UsageError
from arl_trainer.models.flash_attention import HOPPER_AND_BLACKWELL, flash_version

AMPERE = 8  # a major compute capability


def check(learner: LearnerConfig, dtype: str, device: torch.device) -> None:
    """Raise a UsageError if the GPU lacks the dtype or the attention kernel."""
    card = torch.cuda.get_device_properties(device)
    name = f"{card.name} (sm_{card.major}{card.minor})"
    if card.major < AMPERE and dtype == "bfloat16":
        raise UsageError(f"model.dtype is bfloat16, which {name} lacks. Pass --model.dtype float16, or float32.")
    if card.major < AMPERE and learner.attention != "torch":
        raise UsageError(
            f"learner.attention is {learner.attention}, which needs sm_80 or later, and this is {name}. "
            "Pass --learner.attention torch."
        )
    if learner.attention == "flash" and flash_version(card.major) is None:
        is_recent = card.major in HOPPER_AND_BLACKWELL
        install = "pip install flash-attn-4" if is_recent else "pip install flash-attn --no-build-isolation"
        other = "cudnn" if is_recent and learner.backend == "megatron" else "torch"
        raise UsageError(
            f"learner.attention is flash, but no flash-attn that runs on {name} is installed. flash-attn 4 needs an "
            f"H100 or a B200. Pass --learner.attention {other}, or run: {install}"
        )
