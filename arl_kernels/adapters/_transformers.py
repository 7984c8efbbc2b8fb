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
# Any other setting with such a name may change the logits, unless its name also shows that it is about something else.
_SUSPECT = re.compile(r"logit|lm_head")
_HARMLESS = re.compile(r"attn|attention|router|to_keep|output_logits|renormalize|bias")


def head_options(config: Any) -> dict[str, Any]:
    """The `logit_scale` and `softcap` that a model's config asks for. Raises if it may ask for more."""
    config = config.get_text_config()
    for name, value in vars(config).items():
        if _may_change_logits(name) and value not in (None, 0, 1):
            raise ValueError(
                f"This {config.model_type} model sets {name}, which arl_kernels cannot apply to its logits."
            )
    return {"logit_scale": _logit_scale(config), "softcap": getattr(config, "final_logit_softcapping", None)}


def _may_change_logits(setting: str) -> bool:
    if setting in _KNOWN or _HARMLESS.search(setting):
        return False
    return _SUSPECT.search(setting) is not None


def _logit_scale(config: Any) -> float:
    multiplier = 1.0
    for name in _MULTIPLIERS:
        if getattr(config, name, None) is not None:
            multiplier = getattr(config, name)
            break
    logits_scaling = getattr(config, "logits_scaling", None) or 1.0
    if config.model_type == "hyperclovax":  # it multiplies by the setting that the other families divide by
        return multiplier * logits_scaling
    return multiplier / logits_scaling


def active_head(layer: Any) -> Any:
    """The layer that computes the logits. PEFT's modules_to_save wraps the original, and a copy for each adapter."""
    copies = getattr(layer, "modules_to_save", None)
    if copies is None:
        return layer
    if not layer.disable_adapters:
        for name in layer.active_adapters:
            if name in copies:
                return copies[name]
    return layer.original_module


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
    # Accelerate wraps `forward` in its hooks, which must still run, and keeps the original as `_old_forward`.
    method = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
    return replaced(layer, method, forward)
