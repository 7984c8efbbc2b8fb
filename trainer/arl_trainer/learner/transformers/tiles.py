"""Attention over a forest on a CPU: one flash-attention call for each tile, merged by log-sum-exp.

In depth-first order, the queries that see a run of tokens are that run and what follows it, up to the end of its
subtree. So a tile is two slices, and nothing is gathered.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A tile's overheads, counted in query-key pairs.
CALL_PAIRS = 2048  # for the call
ROW_PAIRS = 16  # for each query

# scaled_dot_product_attention's own CPU kernels. It does not return the log-sum-exp, nor take one back.
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Tile(NamedTuple):
    """The keys start:stop, and the queries start:end."""

    start: int
    stop: int
    end: int
    mask: Tensor | None  # additive; None for a run without branches, which is causal


class _Span(NamedTuple):
    """A tile without its mask."""

    start: int
    stop: int
    end: int

    @property
    def cost(self) -> int:
        """In query-key pairs, if every pair is computed."""
        queries = self.end - self.start
        keys = self.stop - self.start
        return queries * (keys + ROW_PAIRS)

    @property
    def causal_cost(self) -> int:
        """The same for a causal call, which skips the pairs above the diagonal."""
        keys = self.stop - self.start
        return self.cost - keys**2 // 2


def tiles_of(ends: Tensor, dtype: torch.dtype) -> list[Tile]:
    """Plan the attention calls for a forest in which token i sees j when j <= i < ends[j].

    The last tile comes first, so that each query meets the tile that holds its own token before any other.
    """
    spans = _merge_small(_nodes(ends))
    return [Tile(*span, mask=_mask(ends, span, dtype)) for span in reversed(spans)]


def _nodes(ends: Tensor) -> list[_Span]:
    """The forest's runs without a branch. The tokens of such a run have one end."""
    later_starts = (ends.diff().nonzero()[:, 0] + 1).tolist()
    starts = [0, *later_starts]
    stops = [*later_starts, len(ends)]
    node_ends = ends[starts].tolist()
    return [_Span(start, stop, end) for start, stop, end in zip(starts, stops, node_ends, strict=True)]


def _merge_small(nodes: list[_Span]) -> list[_Span]:
    """Let neighbours share a tile, for as long as its masked pairs cost less than another call would."""
    spans = [nodes[0]]
    separate_cost = nodes[0].causal_cost  # of the last span's nodes on their own, calls aside
    for node in nodes[1:]:
        last = spans[-1]
        merged = _Span(last.start, node.stop, max(last.end, node.end))
        if merged.cost <= separate_cost + node.causal_cost + CALL_PAIRS:
            spans[-1] = merged
            separate_cost += node.causal_cost
        else:
            spans.append(node)
            separate_cost = node.causal_cost
    return spans


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float | None) -> Tensor:
    """Attend along a plan from `tiles_of`. Every tensor is [1, heads, T, dim]."""
    value_dim = value.shape[3]
    padding = query.shape[3] - value_dim
    if padding == 0:
        return _Tiled.apply(query, key, value, tiles, scale)
    # Latent attention has narrower values than keys, and the kernels take one width.
    value = torch.nn.functional.pad(value, (0, padding))
    return _Tiled.apply(query, key, value, tiles, scale)[..., :value_dim]


def _mask(ends: Tensor, span: _Span, dtype: torch.dtype) -> Tensor | None:
    key_ends = ends[span.start : span.stop]
    if key_ends.min() == span.end:
        return None
    queries = torch.arange(span.start, span.end)[:, None]
    keys = torch.arange(span.start, span.stop)
    invisible = (queries < keys) | (queries >= key_ends)
    return torch.zeros_like(invisible, dtype=dtype).masked_fill_(invisible, -math.inf)


class _Tiled(torch.autograd.Function):
    """A tile's first queries are its own tokens, which it is the first to reach. The later ones merge its result in."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float | None) -> Tensor:
        _, heads, length, _ = query.shape
        out = _empty_by_token(query, torch.promote_types(query.dtype, torch.float32))
        lse = out.new_empty(1, length, heads).transpose(1, 2)
        for start, stop, end, mask in tiles:
            tile_out, tile_lse = _forward(
                query[:, :, start:end],
                key[:, :, start:stop],
                value[:, :, start:stop],
                dropout_p=0.0,
                is_causal=mask is None,
                attn_mask=mask,
                scale=scale,
            )
            own = stop - start
            out[:, :, start:stop] = tile_out[:, :, :own]
            lse[:, :, start:stop] = tile_lse[:, :, :own]
            if end > stop:
                _merge_into(out[:, :, stop:end], lse[:, :, stop:end], tile_out[:, :, own:], tile_lse[:, :, own:])
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.tiles = tiles
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, each tile's gradients are exact, and they add."""
        query, key, value, out, lse = ctx.saved_tensors
        grad_query = _empty_by_token(query, lse.dtype)
        grad_key = _empty_by_token(key)
        grad_value = _empty_by_token(value)
        for start, stop, end, mask in ctx.tiles:
            tile_grad_query, tile_grad_key, tile_grad_value = _backward(
                grad[:, :, start:end],
                query[:, :, start:end],
                key[:, :, start:stop],
                value[:, :, start:stop],
                out[:, :, start:end],
                lse[:, :, start:end],
                dropout_p=0.0,
                is_causal=mask is None,
                attn_mask=mask,
                scale=ctx.scale,
            )
            own = stop - start
            grad_key[:, :, start:stop] = tile_grad_key
            grad_value[:, :, start:stop] = tile_grad_value
            grad_query[:, :, start:stop] = tile_grad_query[:, :, :own]
            if end > stop:
                grad_query[:, :, stop:end].add_(tile_grad_query[:, :, own:])
        return grad_query.to(query.dtype), grad_key, grad_value, None, None


def _merge_into(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Update an attention result and its log-sum-exp in place, with those over further keys."""
    other_share = (other_lse - lse).sigmoid_()
    out.lerp_(other_out.to(out.dtype), other_share[..., None])
    lse.copy_(torch.logaddexp(lse, other_lse))


def _empty_by_token(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty [1, heads, T, dim], laid out like the projections on either side, so that they copy nothing."""
    _, heads, length, dim = like.shape
    return like.new_empty(1, length, heads, dim, dtype=dtype).transpose(1, 2)
