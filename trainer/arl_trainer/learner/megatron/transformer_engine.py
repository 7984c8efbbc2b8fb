"""Megatron's settings for Transformer Engine, which brings FP8, and fused norms and RoPE."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from arl_trainer.config.sections import LearnerConfig
from arl_trainer.core.errors import UsageError

FP8_PROBES = {"mxfp8": "is_mxfp8_available", "blockwise": "is_fp8_block_scaling_available"}
ATTENTION_VARIABLES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")


def settings(learner: LearnerConfig) -> dict[str, Any]:
    """Keywords for TransformerConfig. Weights, embeddings, attention and the head stay in 16 bits."""
    chosen: dict[str, Any] = {"apply_rope_fusion": True}
    if learner.fp8 != "none":
        chosen |= {"fp8": "e4m3", "fp8_recipe": learner.fp8, "fp8_param": False}
        # The cache would double the weights of the policy and the reference, and stay on the card beside the engine.
        chosen["disable_parameter_transpose_cache"] = True
    return chosen


def keep_fp8_out_of_logprobs(model: Any) -> None:
    """Turn FP8 off in passes without gradients.

    Under recomputation, the log-probs come from such passes, and FP8's rounding would swamp their importance ratios.
    """
    from transformer_engine.pytorch import autocast

    def run(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if torch.is_grad_enabled():
            return forward(*inputs, **options)
        with autocast(enabled=False):
            return forward(*inputs, **options)

    for layer in model.decoder.layers:
        layer.forward = partial(run, layer.forward)


def check_usable(learner: LearnerConfig) -> None:
    """Raise a UsageError unless Transformer Engine loads, and has the config's FP8 recipe for this GPU."""
    try:
        from transformer_engine import pytorch
    except (ImportError, OSError, RuntimeError) as error:  # Megatron would then ignore fp8 without a word
        raise UsageError(
            f"Transformer Engine is installed, but does not load: {error}. Build it again for this torch, or remove it."
        ) from None
    if learner.fp8 != "none":
        probe = getattr(pytorch, FP8_PROBES[learner.fp8])
        available, reason = probe(return_reason=True)
        if not available:
            raise UsageError(
                f"learner.fp8 is {learner.fp8}, which this GPU cannot run: {reason} "
                "Choose mxfp8 on B200, blockwise on H100, or none."
            )


def clear_attention_variables() -> None:
    """Transformer Engine's attention never runs here, but Megatron still refuses some values of these."""
    for name in ATTENTION_VARIABLES:
        os.environ.pop(name, None)


def fp8_in_use(model: Any) -> str:
    """What the last pass ran in. It is read from Transformer Engine's own state, and not from the config."""
    recipes = []
    for name, module in model.decoder.named_modules():
        if ".linear_" in name and getattr(module, "fp8", False):
            recipes.append(type(module.fp8_meta["recipe"]).__name__)
    if not recipes:
        return "off"
    return f"{recipes[0]} in {len(recipes)} linear layers"
