"""Attention over a forest of prefix trees, in which a shared prefix is stored and computed once."""

from arl_kernels.attention.attend import tree_attention
from arl_kernels.attention.choice import backend_for
from arl_kernels.attention.plan import TreePlan, plan_tree

__all__ = ["TreePlan", "backend_for", "plan_tree", "tree_attention"]
