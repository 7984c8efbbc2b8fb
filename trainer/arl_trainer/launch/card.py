"""Refuses what this GPU cannot run, before the model loads."""

from importlib import metadata

import torch

from arl_trainer.config.sections import LearnerConfig
from arl_trainer.core.errors import UsageError

AMPERE = 8  # a major compute capability
HOPPER_AND_BLACKWELL = (9, 10)
# From the newest down: each flash-attn's package, and the major compute capabilities that it runs on.
FLASH = {4: ("flash-attn-4", HOPPER_AND_BLACKWELL), 3: ("flash-attn-3", (9,)), 2: ("flash-attn", (8, 9, 10, 12))}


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


def flash_version(major: int) -> int | None:
    """The newest installed flash-attn that runs on this major compute capability."""
    for version, (package, capabilities) in FLASH.items():
        if major in capabilities and _is_installed(package):
            return version
    return None


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
