"""Lets a Transformers model attend over a prefix tree."""

from typing import Any

import transformers
from torch import Tensor

from arl_kernels import TreePlan, tree_attention
from arl_trainer.models.architecture import refuse_extras

TREE = "arl_tree"


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: TreePlan,
    tree_backend: str,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: [1, heads, T, dim] in, and [1, T, heads, dim] out."""
    refuse_extras(options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return tree_attention(query, key, value, tree, scale=scaling, backend=tree_backend)[None], None


transformers.AttentionInterface.register(TREE, _tree_attention)
