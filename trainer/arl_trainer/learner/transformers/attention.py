"""Tells a Transformers model which tokens of a pack attend to which."""

from typing import Any

import torch
import transformers
from torch import Tensor

from arl_kernels import TreePlan, plan_tree, tree_attention
from arl_trainer.learner.packing import MicroBatch
from arl_trainer.models.architecture import refuse_extras
from arl_trainer.models.flash_attention import flash_version

TREE = "arl_tree"


def flash_attention() -> str:
    """Transformers' name for the newest flash-attn that is installed, and that runs on this card."""
    major, _ = torch.cuda.get_device_capability()
    return f"flash_attention_{flash_version(major)}"


def as_tree(batch: MicroBatch) -> dict[str, Any]:
    """The model's keywords for attention over a prefix tree. The plan is made once, and every layer follows it."""
    return {"tree": plan_tree(batch.ends)}


def as_sequences(batch: MicroBatch) -> dict[str, Any]:
    """The model's keywords for flash-attn, which takes a pack of separate sequences."""
    bounds = batch.sequence_bounds(len(batch.tokens))
    longest = int(bounds.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: TreePlan,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: [1, heads, T, dim] in, and [1, T, heads, dim] out."""
    refuse_extras(options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return tree_attention(query, key, value, tree, scale=scaling)[None], None


transformers.AttentionInterface.register(TREE, _tree_attention)
