"""Refuses what this GPU cannot run, before the model loads."""

from importlib import metadata

import torch

from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError

AMPERE = 8
# From the newest down: each flash-attn's package, and the major compute capabilities that it runs on.
FLASH = {4: ("flash-attn-4", (9, 10)), 3: ("flash-attn-3", (9,)), 2: ("flash-attn", (8, 9, 10, 12))}


def check(config: Config, device: torch.device) -> None:
    card, learner = torch.cuda.get_device_properties(device), config.learner
    name = f"{card.name} (sm_{card.major}{card.minor})"
    if card.major < AMPERE and config.model.dtype == "bfloat16":
        raise UsageError(f"model.dtype is bfloat16, which {name} lacks. Pass --model.dtype float16, or float32.")
    if card.major < AMPERE and learner.attention != "torch":
        raise UsageError(
            f"learner.attention is {learner.attention}, which needs sm_80 or later, and this is {name}. "
            "Pass --learner.attention torch."
        )
    if learner.attention == "flash" and flash_version(card.major) is None:
        install = "pip install flash-attn --no-build-isolation"
        if card.major in FLASH[4][1]:
            install = "pip install flash-attn-4"
        other = "cudnn" if learner.backend == "megatron" and card.major in (9, 10) else "torch"
        raise UsageError(
            f"learner.attention is flash, but no flash-attn that runs on {name} is installed. flash-attn 4 needs an "
            f"H100 or a B200. Pass --learner.attention {other}, or run: {install}"
        )


def flash_version(major: int) -> int | None:
    usable = (version for version, (package, cards) in FLASH.items() if major in cards and _is_installed(package))
    return next(usable, None)


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
