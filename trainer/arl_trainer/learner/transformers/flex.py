"""Attention over a forest on a GPU: FlexAttention, with a block mask that is built from the blocks alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK = 128
WIDEST_HEAD_BYTES = 256  # with torch's own tiles, in 99 KiB of shared memory
A100_SHARED_BYTES = 163 << 10
COMPILATIONS = 64  # a model takes five of torch's default eight, and a notebook may train several


def block_mask_of(ends: Tensor) -> BlockMask:
    """Over whole blocks. A token of the padding sees only itself."""
    size = -(-len(ends) // BLOCK) * BLOCK
    ends = torch.cat([ends, torch.arange(len(ends), size, device=ends.device) + 1]).int()
    nearest, farthest = ends.view(-1, BLOCK).aminmax(dim=1)
    starts = torch.arange(0, size, BLOCK, device=ends.device)
    rows = starts[:, None]
    whole = (starts < rows) & (rows + BLOCK <= nearest)
    some = (starts <= rows) & (rows < farthest) & ~whole

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(*_listed(some), *_listed(whole), BLOCK_SIZE=BLOCK, mask_mod=visible)


def block_attention(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """Every tensor is [1, heads, T, dim]."""
    length = query.shape[2]
    padded = (torch.nn.functional.pad(states, (0, 0, 0, -length % BLOCK)) for states in (query, key, value))
    query, key, value = (states.contiguous() for states in padded)
    return attend(query, key, value, mask, scale)[:, :, :length]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """The same on whole blocks."""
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
    return torch._dynamo.config.patch(recompile_limit=COMPILATIONS)(torch.compile(flex_attention, fullgraph=True))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their numbers first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]
