"""The FlexAttention backend, with a block mask that is built from the blocks alone."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from arl_kernels.attention.layout import batched, unbatched
from arl_kernels.attention.plan import TreePlan
from arl_kernels.sizes import round_up

BLOCK = 128
NARROWEST_HEAD = 16  # that FlexAttention takes
WIDEST_HEAD_BYTES = 256  # with torch's own tiles, in 99 KiB of shared memory
A100_SHARED_BYTES = 163 << 10
COMPILATIONS = 64  # a model takes five of torch's default eight, and a notebook may train several


def attend(query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> Tensor:
    needs_gradient = torch.is_grad_enabled() and any(states.requires_grad for states in (query, key, value))
    if needs_gradient and not query.is_cuda:
        raise ValueError(
            "backend is 'flex', but FlexAttention has no backward pass on a CPU. "
            "Pass backend='auto', or call it under torch.no_grad()."
        )
    mask = plan.table(block_mask_of)
    out = attend_blocks(_in_whole_blocks(query), _in_whole_blocks(key), _in_whole_blocks(value), mask, scale)
    return unbatched(out)[: len(plan), :, : value.shape[2]].contiguous()


def block_mask_of(plan: TreePlan) -> BlockMask:
    """The plan's mask, padded to whole blocks. Padding sees only itself."""
    size = round_up(len(plan), BLOCK)
    ends = plan.upload(np.concatenate([plan.ends, np.arange(len(plan), size) + 1]))

    # The tables have a row for each block of queries, and a column for each block of keys.
    earliest_end, latest_end = ends.view(-1, BLOCK).aminmax(dim=1)
    key_starts = torch.arange(0, size, BLOCK, device=ends.device)
    query_starts = key_starts[:, None]
    fully_visible = (key_starts < query_starts) & (query_starts + BLOCK <= earliest_end)
    any_visible = (key_starts <= query_starts) & (query_starts < latest_end)

    def in_tree(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    visible = in_tree
    if plan.window is not None:
        positions = plan.upload(np.pad(plan.positions, (0, size - len(plan)), mode="edge"))
        reach = positions + plan.window  # a tensor, so that another window needs no other kernel
        lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
        fully_visible &= highest[:, None] < lowest + plan.window
        any_visible &= lowest[:, None] < highest + plan.window

        def in_window(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

        visible = in_window

    partly_visible = any_visible & ~fully_visible
    return BlockMask.from_kv_blocks(
        *_block_lists(partly_visible), *_block_lists(fully_visible), BLOCK_SIZE=BLOCK, mask_mod=visible
    )


def _in_whole_blocks(states: Tensor) -> Tensor:
    """Always a fresh copy, so that the compiled code meets one layout."""
    length, _, head_size = states.shape
    padding = (0, max(NARROWEST_HEAD - head_size, 0), 0, 0, 0, round_up(length, BLOCK) - length)
    return batched(torch.nn.functional.pad(states, padding).contiguous())


def attend_blocks(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """Run the compiled FlexAttention on [1, heads, T, head size] tensors that are already whole blocks."""
    options = _kernel_options(query)
    out: Tensor = _compiled()(query, key, value, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options)
    return out


def _kernel_options(query: Tensor) -> dict[str, int]:
    """torch picks tiles for an A100 on every card of its generation. Wide heads then overflow the smaller ones."""
    head_bytes = query.shape[-1] * query.element_size()
    if not query.is_cuda or head_bytes <= WIDEST_HEAD_BYTES:
        return {}
    card: Any = torch.cuda.get_device_properties(query.device)
    if card.shared_memory_per_block_optin >= A100_SHARED_BYTES:
        return {}
    tile = 32 if query.element_size() == 2 else 16
    sizes = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
    return dict.fromkeys(sizes, tile) | {"fwd_num_stages": 2, "bwd_num_stages": 1}


@cache
def _compiled() -> Any:
    """With fullgraph, a failure is an error. Without it, FlexAttention would go on with a whole score matrix."""
    compiled = torch.compile(flex_attention, fullgraph=True)
    with_higher_limit = torch._dynamo.config.patch(recompile_limit=COMPILATIONS)
    return with_higher_limit(compiled)


def _block_lists(table: Tensor) -> tuple[Tensor, Tensor]:
    """A table of booleans as BlockMask takes it: each row's count of true blocks, and its indices with those first."""
    indices = table.int().argsort(dim=1, descending=True, stable=True).int()
    counts = table.sum(1).int()
    return counts[None, None], indices[None, None]
