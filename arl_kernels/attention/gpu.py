"""The Triton backend: allocates for the kernels in kernels.py, and launches them."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from arl_kernels.attention import kernels
from arl_kernels.attention.blocks import list_blocks
from arl_kernels.attention.gpu_tiles import WIDEST_HEAD, Tile, choose_tiles
from arl_kernels.attention.plan import TreePlan
from arl_kernels.backends import gpu
from arl_kernels.ops import refuse_second_derivative
from arl_kernels.sizes import round_up

# Triton compiles a kernel again when an address or a stride stops being a multiple of this. So all of them are.
ALIGNMENT = 16
LARGEST_TOKEN_STRIDE = 2**23  # within a block, offsets are 32-bit


class _Work(NamedTuple):
    """One kernel's lists on the device, and their sizes for the host."""

    lists: kernels.Lists
    longest: int  # the steps of the longest program
    total: int


def attend(query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> Tensor:
    for name, states in {"query": query, "value": value}.items():
        if states.shape[2] > WIDEST_HEAD:
            raise ValueError(
                f"{name} has heads of size {states.shape[2]}, but backend 'triton' takes at most {WIDEST_HEAD}. "
                "Pass backend='auto'."
            )
    out: Tensor = _Attention.apply(*map(_aligned, (query, key, value)), plan, scale)
    return out if out.shape[2] == value.shape[2] else out[..., : value.shape[2]].contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> Tensor:
        ctx.launcher = _Launcher(query, key, value, plan, scale)
        out, lse = ctx.launcher.forward(query, key, value)
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tree_attention")
        *saved, lse = ctx.saved_tensors
        # A hook that offloads saved tensors may bring them back in another layout.
        query, key, value, out, grad = map(_aligned, (*saved, grad))
        grad_query, baselines = ctx.launcher.backward_queries(query, key, value, out, grad, lse)
        grad_key, grad_value = ctx.launcher.backward_keys(query, key, value, grad, lse, baselines)
        return grad_query, grad_key, grad_value, None, None


class _Launcher:
    """Launches the three kernels for one call. It holds none of the call's tensors."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float) -> None:
        self._plan = plan
        self._scale = scale
        self._heads = query.shape[1]
        self._group = query.shape[1] // key.shape[1]
        self._key_size = key.shape[2]
        self._value_size = value.shape[2]
        self._card = gpu.describe(query.device)
        self._tiles = choose_tiles(self._card.major, query.dtype, max(self._key_size, self._value_size))
        self._tma = self._card.major in gpu.TMA_CARDS and query.element_size() == 2

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result, and each query's log-sum-exp."""
        tile = self._tiles.forward
        out = query.new_empty(len(query), self._heads, self._value_size)
        lse = query.new_empty(self._heads, round_up(len(query), kernels.PITCH.value), dtype=torch.float32)
        self._launch(
            kernels.attention_forward,
            tile,
            self._plan.table(_work, tile.queries, tile.keys, False),
            self._heads,
            **_strided(query=query),
            **self._streamed(tile.keys, key=key, value=value),
            out=out,
            lse=lse,
            heads=self._heads,
        )
        return out, lse

    def backward_queries(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, grad: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the queries' gradient, and the baselines that `backward_keys` needs."""
        tile = self._tiles.backward_queries
        grad_query = query.new_empty(query.shape)
        # Filling it also binds CUDA's context to autograd's thread, without which no TMA descriptor can be made.
        baselines = torch.zeros_like(lse)
        self._launch(
            kernels.attention_backward_queries,
            tile,
            self._plan.table(_work, tile.queries, tile.keys, False),
            self._heads,
            **_strided(query=query, out=out, grad=grad),
            **self._streamed(tile.keys, key=key, value=value),
            grad_query=grad_query,
            lse=lse,
            baselines=baselines,
            heads=self._heads,
        )
        return grad_query, baselines

    def backward_keys(
        self, query: Tensor, key: Tensor, value: Tensor, grad: Tensor, lse: Tensor, baselines: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the keys' gradient and the values'."""
        tile = self._tiles.backward_keys
        work = self._plan.table(_work, tile.queries, tile.keys, True)
        part_heads = self._heads_in_a_part(work)
        parts = self._heads // part_heads
        grad_key = key.new_empty(len(key), parts, self._key_size)
        grad_value = value.new_empty(len(key), parts, self._value_size)
        self._launch(
            kernels.attention_backward_keys,
            tile,
            work,
            parts,
            **_strided(key=key, value=value),
            **self._streamed(tile.queries, query=query, grad=grad),
            grad_key=grad_key,
            grad_value=grad_value,
            lse=lse,
            baselines=baselines,
            parts=parts,
            part_heads=part_heads,
        )
        if part_heads == self._group:
            return grad_key, grad_value
        by_key_head = key.shape[1], self._group // part_heads
        return grad_key.unflatten(1, by_key_head).sum(2), grad_value.unflatten(1, by_key_head).sum(2)

    def _heads_in_a_part(self, work: _Work) -> int:
        """The most query heads that a program can take without outlasting the others.

        Every query of a tree sees its prompt, so the prompt's programs are by far the longest.
        """
        fair_share = work.total * self._heads / self._card.multiprocessors
        divisors = (count for count in range(1, self._group + 1) if self._group % count == 0)
        return max((count for count in divisors if count * work.longest <= fair_share), default=1)

    def _streamed(self, tokens: int, **tensors: Tensor) -> dict[str, Any]:
        """The tensors that a kernel loops over, in blocks of this many tokens."""
        if not self._tma:
            return _strided(**tensors)
        return {name: _descriptor(states, tokens) for name, states in tensors.items()}

    def _launch(self, kernel: Any, tile: Tile, work: _Work, programs_per_block: int, **arguments: Any) -> None:
        plan = self._plan
        with torch.cuda.device(plan.device if plan.device.type == "cuda" else -1):  # Triton takes the current one
            kernel[(len(work.lists.programs) * programs_per_block,)](
                **arguments,
                forest=plan.table(_forest),
                lists=work.lists,
                window=plan.window,
                length=len(plan),
                group=self._group,
                scale=self._scale,
                KEY_SIZE=self._key_size,
                VALUE_SIZE=self._value_size,
                QUERIES=tile.queries,
                KEYS=tile.keys,
                TMA=self._tma,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )


def _aligned(states: Tensor) -> Tensor:
    """The tensor itself, if it is any usual view of heads whose size is a multiple of 16. Otherwise, a copy."""
    if states.shape[2] % ALIGNMENT:
        return pad(states, (0, -states.shape[2] % ALIGNMENT)).contiguous()
    token_stride, head_stride = _strides(states)
    starts_aligned = states.data_ptr() % ALIGNMENT == 0
    steps_aligned = all(stride > 0 and stride % ALIGNMENT == 0 for stride in (token_stride, head_stride))
    if starts_aligned and steps_aligned and states.stride(2) == 1 and token_stride <= LARGEST_TOKEN_STRIDE:
        return states
    return states.clone(memory_format=torch.contiguous_format)


def _strides(states: Tensor) -> tuple[int, int]:
    """Between tokens, and between heads. On an axis of length 1, torch's own stride may be anything."""
    length, heads, size = states.shape
    return states.stride(0) if length > 1 else heads * size, states.stride(1) if heads > 1 else size


def _strided(**tensors: Tensor) -> dict[str, Any]:
    return {name: kernels.Strided(states, *_strides(states)) for name, states in tensors.items()}


def _descriptor(states: Tensor, tokens: int) -> Any:
    block_shape = [tokens, 1, triton.next_power_of_2(states.shape[2])]
    return TensorDescriptor(states, list(states.shape), [*_strides(states), 1], block_shape)


def _forest(plan: TreePlan) -> kernels.Forest:
    padding = (0, -len(plan) % kernels.PITCH.value)
    positions = None if plan.window is None else plan.upload(np.pad(plan.positions, padding))
    return kernels.Forest(plan.upload(np.pad(plan.ends, padding)), positions)


def _work(plan: TreePlan, queries: int, keys: int, by_keys: bool) -> _Work:
    programs, masked, runs, steps = list_blocks(plan, queries, keys, by_keys=by_keys)
    return _Work(kernels.Lists(*map(plan.upload, (programs, masked, runs))), int(steps.max()), int(steps.sum()))
