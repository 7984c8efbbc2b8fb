"""Attention over a forest on a GPU: FlexAttention, with a block mask that is built from the blocks alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from arl_kernels.sizes import round_up

BLOCK = 128
WIDEST_HEAD_BYTES = 256  # with torch's own tiles, in 99 KiB of shared memory
A100_SHARED_BYTES = 163 << 10
COMPILATIONS = 64  # a model takes five of torch's default eight, and a notebook may train several


def block_mask_of(ends: Tensor) -> BlockMask:
    """The mask in which token i sees j when j <= i < ends[j], padded to whole blocks. Padding sees only itself."""
    size = round_up(len(ends), BLOCK)
    padding_ends = torch.arange(len(ends), size, device=ends.device) + 1
    ends = torch.cat([ends, padding_ends]).int()

    # The tables have a row for each block of queries, and a column for each block of keys.
    earliest_end, latest_end = ends.view(-1, BLOCK).aminmax(dim=1)
    key_starts = torch.arange(0, size, BLOCK, device=ends.device)
    query_starts = key_starts[:, None]
    fully_visible = (key_starts < query_starts) & (query_starts + BLOCK <= earliest_end)
    any_visible = (key_starts <= query_starts) & (query_starts < latest_end)
    partly_visible = any_visible & ~fully_visible

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(
        *_block_lists(partly_visible), *_block_lists(fully_visible), BLOCK_SIZE=BLOCK, mask_mod=visible
    )


def block_attention(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """Attend under a mask from `block_mask_of`. Every tensor is [1, heads, T, dim]."""
    length = query.shape[2]
    padding = round_up(length, BLOCK) - length

    def padded(states: Tensor) -> Tensor:
        return torch.nn.functional.pad(states, (0, 0, 0, padding)).contiguous()

    out = attend(padded(query), padded(key), padded(value), mask, scale)
    return out[:, :, :length]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """Run the compiled FlexAttention on tensors that are already whole blocks."""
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
