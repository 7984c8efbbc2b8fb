"""What a Transformers model does between its last hidden state and its logits."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from arl_kernels.adapters._patches import replaced

_MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
_KNOWN = {*_MULTIPLIERS, "logits_scaling", "final_logit_softcapping"}
_SUSPECT = re.compile(r"logit|lm_head")
_HARMLESS = re.compile(r"attn|attention|router|to_keep|output_logits|renormalize|bias")


def head_options(config: Any) -> dict[str, Any]:
    """The `logit_scale` and `softcap` that a model's config asks for. Raises if it may ask for more."""
    config = config.get_text_config()
    for name, value in vars(config).items():
        if _SUSPECT.search(name) and not _HARMLESS.search(name) and name not in _KNOWN and value not in (None, 0, 1):
            raise ValueError(
                f"This {config.model_type} model sets {name}, which arl_kernels cannot apply to its logits."
            )
    scale = next((value for name in _MULTIPLIERS if (value := getattr(config, name, None)) is not None), 1.0)
    divisor = getattr(config, "logits_scaling", None) or 1.0
    scale = scale * divisor if config.model_type == "hyperclovax" else scale / divisor
    return {"logit_scale": scale, "softcap": getattr(config, "final_logit_softcapping", None)}


def active_head(layer: Any) -> Any:
    """The layer that computes the logits. PEFT's modules_to_save wraps the original, and a copy for each adapter."""
    copies = getattr(layer, "modules_to_save", None)
    if copies is None:
        return layer
    active = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in copies]
    return copies[active[0]] if active else layer.original_module


def as_head(layer: Any, forward: Callable[[Tensor], Any]) -> AbstractContextManager[None]:
    """Have calls to the output layer run `forward`.

    The layer is still called as a module, so FSDP gathers its weight and reduces its gradient. Reading the weight
    from outside, with a plain `full_tensor()`, would skip that reduction without an error.
    """
    if not isinstance(layer, torch.nn.Linear) or type(layer).forward is not torch.nn.Linear.forward:
        raise TypeError(
            f"The model's output layer is a {type(layer).__module__}.{type(layer).__name__}, but must be a plain "
            "Linear. Leave it out of LoRA and of quantization."
        )
    return replaced(layer, "_old_forward" if hasattr(layer, "_old_forward") else "forward", forward)  # Accelerate's
