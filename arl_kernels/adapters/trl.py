"""Replaces TRL's fused head, which GRPOTrainer uses for both the policy and the reference."""

import warnings

import torch
import trl.trainer.utils as trl_utils
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction

from arl_kernels import linear_logprobs
from arl_kernels.adapters._fsdp import whole_weight
from arl_kernels.adapters._host import require_parameters, require_version

__all__ = ["disable", "enable"]

_SUPPORTED_OUTPUTS = {"log_probs", "entropy"}


def enable() -> None:
    """Call this once in each process, before training."""
    require_version("trl", at_least="1.20", below="2")
    require_parameters(
        trl_utils._ChunkedLogProbFunction.forward,
        "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs "
        "support_ids score_ids",
    )
    trl_utils._ChunkedLogProbFunction = _Head


def disable() -> None:
    """Restore TRL's own head."""
    trl_utils._ChunkedLogProbFunction = ChunkedLogProbFunction


class _Head(ChunkedLogProbFunction):
    """Takes the arguments of TRL's own head, and returns its six results."""

    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if hasattr(weight, "ds_status"):
            raise RuntimeError("ZeRO-3 frees the output weight before the backward pass. Use ZeRO-2 or FSDP2.")
        weight = whole_weight(weight)
        if bias is not None:
            bias = whole_weight(bias)
        if support_ids is not None or score_ids is not None or not _SUPPORTED_OUTPUTS.issuperset(outputs):
            warnings.warn("TRL wants more than log-probs and entropy here, so its own head runs.", stacklevel=2)
            head = hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale
            return ChunkedLogProbFunction.apply(*head, outputs, support_ids, score_ids)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight = weight.to(hidden.dtype)  # as TRL does
        logprobs, entropy = linear_logprobs(
            hidden,
            weight,
            targets,
            temperature=temperature,
            bias=bias,
            logit_scale=logit_scale,
            softcap=softcap,
            entropy="entropy" in outputs,
        )
        return logprobs, entropy, None, None, None, None
