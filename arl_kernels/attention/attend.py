"""`tree_attention`: checks the arguments, and hands them to a backend."""

import importlib
import math
from numbers import Real

import torch
from torch import Tensor

from arl_kernels.attention.choice import backend_for
from arl_kernels.attention.layout import with_dense_heads
from arl_kernels.attention.plan import TreePlan, plan_tree
from arl_kernels.ops import without_autocast

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Imported on first use, so that a backend works without what the others need.
MODULES = {"cpu": "cpu", "flex": "flex", "triton": "gpu"}


@torch._disable_dynamo  # torch.compile breaks its graph here, and so does not compile anew for each forest
def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor | TreePlan,
    *,
    scale: float | None = None,
    positions: Tensor | None = None,
    window: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend over a forest of T tokens in depth-first order: each token to itself and to its ancestors.

    Args:
        query: [T, Hq, D].
        key: [T, Hkv, D], where Hkv divides Hq. Query head h reads key head h // (Hq // Hkv).
        value: [T, Hkv, Dv]. Dv is usually D.
        ends: [T] int32 or int64. Token i attends to j when j <= i < ends[j]. Or a plan from `plan_tree`, which spares
            each layer the checks, and the wait for a tensor on a GPU.
        scale: The factor on the scores. By default, 1 / sqrt(D).
        positions: [T] int32 or int64, which the window counts in. By default, each token's depth in its tree.
        window: With it, token i attends to j only when also positions[i] - positions[j] < window.
        backend: "auto", "triton", "flex" or "cpu". A named one that cannot run raises.

    Returns:
        [T, Hq, Dv], contiguous, and differentiable once.
    """
    _check_layout(query, key, value)
    name = backend_for(query.device, backend)
    query, key, value = map(_as_autocast_wants, (query, key, value))
    _check_dtypes(query, key, value, name)
    plan = _plan_for(query, ends, positions, window)
    scale = query.shape[2] ** -0.5 if scale is None else _checked_scale(scale)
    with without_autocast(query.device):
        if len(plan) == 0:
            return _empty_result(query, key, value)
        module = importlib.import_module(f"arl_kernels.attention.{MODULES[name]}")
        out: Tensor = module.attend(*map(with_dense_heads, (query, key, value)), plan, scale)
    return out


def _check_layout(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, states in {"query": query, "key": key, "value": value}.items():
        if not isinstance(states, Tensor):
            raise TypeError(f"{name} is a {type(states).__name__}, but must be a tensor.")
        if hasattr(states, "placements"):
            raise TypeError(f"{name} is a DTensor. Pass {name}.to_local(), with every token and this rank's heads.")
        if states.dim() != 3 or 0 in states.shape[1:]:
            raise ValueError(
                f"{name} is {tuple(states.shape)}, but must be [tokens, heads, head size], with no batch axis. "
                f"For [1, heads, tokens, head size], pass {name}[0].transpose(0, 1)."
            )
        if states.device != query.device:
            raise ValueError(f"{name} is on {states.device}, but query is on {query.device}.")
    length, query_heads, head_size = query.shape
    key_heads = key.shape[1]
    if key.shape != (length, key_heads, head_size):
        raise ValueError(
            f"key is {tuple(key.shape)}, but must be [{length}, heads, {head_size}], "
            f"since query is {tuple(query.shape)}."
        )
    if query_heads % key_heads:
        raise ValueError(f"query has {query_heads} heads, which is no multiple of the {key_heads} that key has.")
    if value.shape[:2] != key.shape[:2]:
        raise ValueError(
            f"value is {tuple(value.shape)}, but must be [{length}, {key_heads}, head size], "
            f"since key is {tuple(key.shape)}."
        )


def _as_autocast_wants(states: Tensor) -> Tensor:
    """The rule of scaled_dot_product_attention."""
    if states.dtype in DTYPES and torch.is_autocast_enabled(states.device.type):
        return states.to(torch.get_autocast_dtype(states.device.type))
    return states


def _check_dtypes(query: Tensor, key: Tensor, value: Tensor, backend: str) -> None:
    allowed = (*DTYPES, torch.float64) if backend == "cpu" else DTYPES
    if query.dtype not in allowed:
        raise ValueError(f"query is {query.dtype}, but backend {backend!r} takes {', '.join(map(str, allowed))}.")
    for name, states in {"key": key, "value": value}.items():
        if states.dtype != query.dtype:
            raise ValueError(
                f"{name} is {states.dtype}, but query is {query.dtype}. Cast them, or call under torch.autocast."
            )


def _plan_for(query: Tensor, ends: Tensor | TreePlan, positions: Tensor | None, window: int | None) -> TreePlan:
    if isinstance(ends, TreePlan):
        if positions is not None or window is not None:
            name = "positions" if window is None else "window"
            raise ValueError(f"{name} is given, but ends is a plan, which holds its own. Pass {name} to plan_tree.")
        plan = ends
    else:
        plan = plan_tree(ends, positions=positions, window=window, device=query.device)
    if len(plan) != len(query):
        raise ValueError(f"ends is for {len(plan)} tokens, but query is {tuple(query.shape)}, which has {len(query)}.")
    if plan.device != query.device:
        raise ValueError(
            f"ends is a plan for {plan.device}, but query is on {query.device}. Pass device=query.device to plan_tree."
        )
    return plan


def _checked_scale(scale: float) -> float:
    if isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"scale is a {type(scale).__name__}, but must be a number.")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}, but must be positive and finite.")
    return float(scale)


def _empty_result(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """It depends on all three, so that a rank with no tokens still gives each projection a gradient."""
    return query.new_zeros(0, query.shape[1], value.shape[2]) + query.sum() + key.sum() + value.sum()
