"""The CPU backend: our C++ kernel where it is faster, or else one call of torch's per tile, merged by log-sum-exp."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from arl_kernels.attention import cpu_flash
from arl_kernels.attention.cpu_tiles import Strip, Tile, strips_of
from arl_kernels.attention.layout import batched, unbatched, with_dense_heads
from arl_kernels.attention.plan import TreePlan
from arl_kernels.ops import refuse_second_derivative

# Finite, since with -inf torch reports a log-sum-exp of 0 for a query that sees none of a tile's keys.
HIDDEN = np.float32(-1e30)
NARROW_KEYS = 128  # in the mean strip

# scaled_dot_product_attention's own CPU kernels. It does not return the log-sum-exp, nor take one back.
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend(query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> Tensor:
    kernels = cpu_flash.faster_kernels(query.dtype)
    if kernels is None or not all(map(cpu_flash.has_own_memory, (query, key, value))):
        return _attend_by_tiles(query, key, value, plan, scale)
    out: Tensor = cpu_flash.Flash.apply(query, key, value, plan, scale, kernels)
    return out


def _attend_by_tiles(query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> Tensor:
    value_size = value.shape[2]
    size = max(query.shape[2], value_size)  # latent attention has narrower values than keys, and the kernels take one

    def widened(states: Tensor) -> Tensor:
        return states if states.shape[2] == size else pad(states, (0, size - states.shape[2]))

    states = widened(query), widened(key), widened(value)
    everything = slice(0, len(plan))
    if plan.table(strips_of) == [Strip(everything, [Tile(everything, masked=False)])]:  # so nothing is to be merged
        out = unbatched(_forward(*map(batched, states), is_causal=True, scale=scale)[0])
    else:
        out = _Tiled.apply(*states, plan, scale)
    return (out if value_size == size else out[..., :value_size]).contiguous()


class _Tiled(torch.autograd.Function):
    """A strip's first queries are its own tokens, which it is the first to reach. Later ones merge its result in."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> Tensor:
        out = query.new_empty(query.shape, dtype=torch.promote_types(query.dtype, torch.float32))
        lse = out.new_empty(query.shape[:2])
        for keys, tiles in plan.table(strips_of):
            for tile in tiles:
                rows = tile.queries
                states = map(batched, (query[rows], key[keys], value[keys]))
                results = _forward(*states, scale=scale, **_visibility(plan, keys, tile, lse.dtype))
                tile_out, tile_lse = map(unbatched, results)
                own = _own_tokens(keys, tile)
                out[rows][:own] = tile_out[:own]
                lse[rows][:own] = tile_lse[:own]
                if own < len(tile_out):
                    _merge_into(out[rows][own:], lse[rows][own:], tile_out[own:], tile_lse[own:])
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.plan = plan
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, each tile's gradients are exact, and they add."""
        refuse_second_derivative("tree_attention")
        query, key, value, out, lse = ctx.saved_tensors
        grad = with_dense_heads(grad)
        dtype = query.dtype
        if _backward_is_faster_in_float32(ctx.plan):
            grad, query, key, value, out = (states.to(lse.dtype) for states in (grad, query, key, value, out))
        grad_query = lse.new_empty(query.shape)
        grad_key = key.new_empty(key.shape)
        grad_value = value.new_empty(value.shape)
        for keys, tiles in ctx.plan.table(strips_of):
            key_total = None
            value_total = None
            for tile in tiles:
                rows = tile.queries
                states = map(batched, (grad[rows], query[rows], key[keys], value[keys], out[rows], lse[rows]))
                results = _backward(*states, scale=ctx.scale, **_visibility(ctx.plan, keys, tile, lse.dtype))
                query_part, key_part, value_part = map(unbatched, results)
                own = _own_tokens(keys, tile)
                grad_query[rows][:own] = query_part[:own]
                if own < len(query_part):
                    grad_query[rows][own:].add_(query_part[own:])
                key_total = _added(key_total, key_part, lse.dtype)
                value_total = _added(value_total, value_part, lse.dtype)
            grad_key[keys] = key_total
            grad_value[keys] = value_total
        return grad_query.to(dtype), grad_key.to(dtype), grad_value.to(dtype), None, None


def _backward_is_faster_in_float32(plan: TreePlan) -> bool:
    """Without AMX, torch's 16-bit kernel takes up to twice as long on narrow strips, and less on wide ones."""
    is_narrow = len(plan) < NARROW_KEYS * len(plan.table(strips_of))
    return is_narrow and not torch.cpu._is_amx_tile_supported()


def _own_tokens(keys: slice, tile: Tile) -> int:
    """How many of the tile's queries are the keys' own tokens."""
    count: int = keys.stop - keys.start
    return count if tile.queries.start == keys.start else 0


def _visibility(plan: TreePlan, keys: slice, tile: Tile, dtype: torch.dtype) -> dict[str, Any]:
    """The kernels' keywords for one tile. A mask is made for each call, since all together can be quadratic."""
    if not tile.masked:
        return {"dropout_p": 0.0, "is_causal": tile.queries.start == keys.start}
    queries = np.arange(tile.queries.start, tile.queries.stop)[:, None]
    visible = (np.arange(keys.start, keys.stop) <= queries) & (queries < plan.ends[keys])
    if plan.window is not None:
        visible &= plan.positions[queries] < plan.positions[keys] + plan.window
    mask = torch.from_numpy(np.where(visible, np.float32(0), HIDDEN))
    return {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask.to(dtype)}


def _merge_into(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Update an attention result and its log-sum-exp in place, with those over further keys."""
    other_share = (other_lse - lse).sigmoid_()
    out.lerp_(other_out.to(out.dtype), other_share[..., None])
    lse.copy_(torch.logaddexp(lse, other_lse))


def _added(total: Tensor | None, part: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum in `dtype`. A lone part is left as it is."""
    return part if total is None else total.to(dtype).add_(part)
