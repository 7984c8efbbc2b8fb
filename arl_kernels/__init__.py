"""Log-probs and policy losses that never store the vocabulary logits, and attention over prefix trees."""

from arl_kernels.attention import TreePlan, plan_tree, tree_attention
from arl_kernels.config import LossConfig, LossStats
from arl_kernels.fused import fused_policy_loss
from arl_kernels.logprobs import linear_logprobs
from arl_kernels.loss import policy_loss
from arl_kernels.padded import pack_actions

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
