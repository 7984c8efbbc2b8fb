"""Log-probs and policy losses that never store the vocabulary logits, and attention over prefix trees."""

import importlib
from typing import TYPE_CHECKING, Any

from arl_kernels.config import LossConfig, LossStats
from arl_kernels.fused import fused_policy_loss
from arl_kernels.logprobs import linear_logprobs
from arl_kernels.loss import policy_loss
from arl_kernels.padded import pack_actions

if TYPE_CHECKING:
    from arl_kernels.attention import TreePlan, plan_tree, tree_attention

__all__ = [
    "LossConfig",
    "LossStats",
    "TreePlan",
    "fused_policy_loss",
    "linear_logprobs",
    "pack_actions",
    "plan_tree",
    "policy_loss",
    "tree_attention",
]


def __getattr__(name: str) -> Any:
    """Attention is imported on first use, since it needs NumPy and the losses need torch alone."""
    if name in ("TreePlan", "plan_tree", "tree_attention"):
        return getattr(importlib.import_module("arl_kernels.attention"), name)
    raise AttributeError(f"module 'arl_kernels' has no attribute {name!r}")
