"""Checks the head's arguments, and flattens them into what a custom op can take."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels import backends

IGNORED = -100
LOWEST_TEMPERATURE = 1e-6  # below it, float32 cannot hold the scaled logits closely enough for their exponentials
TEMPERATURE_RULE = f"must be finite and at least {LOWEST_TEMPERATURE:g}. To score greedy samples, pass 1."
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class HeadCall(NamedTuple):
    """The leading arguments of every op that runs the head."""

    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H], this rank's shard
    bias: Tensor | None  # [V]
    labels: Tensor  # [N] int64 global ids, or IGNORED; this and the next may be on the host
    inv_temperature: Tensor  # [N] float32
    logit_scale: float
    softcap: float | None
    vocab_size: int
    group_name: str | None
    workspace_bytes: int | None
    backend: str

    @property
    def leaves(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments that can have a gradient."""
        return self.hidden, self.weight, self.bias

    def new_floats(self, *shape: int) -> Tensor:
        return self.hidden.new_empty(shape, dtype=torch.float32)


HEAD_LEAVES = 3
HEAD_TENSORS = 5  # the fields of HeadCall that are tensors come first
HEAD_ARGS = len(HeadCall._fields)
HEAD_SCHEMA = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor inv_temperature, float logit_scale, "
    "float? softcap, SymInt vocab_size, str? group_name, SymInt? workspace_bytes, str backend"
)


def head_call(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    mask: Tensor | None,
    temperature: float | Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    vocab_size: int | None,
    group: dist.ProcessGroup | None,
    workspace_bytes: int | None,
    backend: str,
) -> HeadCall:
    """Check the arguments that `linear_logprobs` documents, and flatten the batch to N rows."""
    check_backend(backend)
    check_tensors(hidden=hidden, weight=weight, bias=bias)
    check_tensors(labels=labels, mask=mask)
    if not labels.is_cpu:
        check_tensors(hidden=hidden, labels=labels)
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
    _check_layout(hidden, weight, labels, mask, bias)

    shards = 1 if group is None else dist.get_world_size(group)
    weight_rows = weight.shape[0] * shards
    if vocab_size is None:
        vocab_size = weight_rows
    if not 0 < vocab_size <= weight_rows:
        raise ValueError(f"vocab_size is {vocab_size}, but must be from 1 to the weight's {weight_rows} rows.")
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"logit_scale is {logit_scale}, but must be finite.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be finite and above 0. Pass None for no cap.")
    if workspace_bytes is not None and workspace_bytes <= 0:
        raise ValueError(f"workspace_bytes is {workspace_bytes}, but must be above 0. Pass None for the default.")

    labels = labels.long()
    if mask is not None:
        labels = torch.where(mask.bool(), labels, IGNORED)
    return HeadCall(
        hidden=hidden.reshape(labels.numel(), weight.shape[1]),
        weight=weight,
        bias=bias,
        labels=labels.reshape(-1),
        inv_temperature=_inv_temperature(temperature, hidden, labels),
        logit_scale=float(logit_scale),
        softcap=None if softcap is None else float(softcap),
        vocab_size=vocab_size,
        group_name=group.group_name if group is not None and shards > 1 else None,
        workspace_bytes=None if workspace_bytes is None else int(workspace_bytes),
        backend=backend,
    )


def filled(shape: tuple[int, ...], value: float, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Like torch.full, but torch.compile takes the value as an input, and does not compile again when it changes."""
    return torch.ones(shape, dtype=dtype, device=device) * value


def check_backend(backend: str) -> None:
    if backend not in backends.NAMES:
        raise ValueError(f"backend is {backend!r}, but must be one of {', '.join(backends.NAMES)}.")


def check_tensors(**tensors: Tensor | None) -> None:
    """Every argument that is given must be a local tensor on the first one's device."""
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first_name, first = given[0]
    for name, tensor in given:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor.")
        if hasattr(tensor, "placements"):
            raise TypeError(
                f"{name} is a DTensor. Pass {name}.full_tensor(grad_placements=[Partial('avg')]) under FSDP2, "
                f"or {name}.to_local() together with `group` for a vocabulary shard."
            )
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}. Move it there.")


def _check_layout(hidden: Tensor, weight: Tensor, labels: Tensor, mask: Tensor | None, bias: Tensor | None) -> None:
    if hidden.dim() == 0 or weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or weight.numel() == 0:
        raise ValueError(
            f"weight is {tuple(weight.shape)} and hidden is {tuple(hidden.shape)}, but they must be [vocab, H] "
            "and [..., H]. If weight is transposed, pass weight.T."
        )
    if hidden.dtype not in DTYPES or weight.dtype != hidden.dtype:
        raise ValueError(
            f"hidden is {hidden.dtype} and weight is {weight.dtype}, but both must be the same one of float32, "
            "bfloat16 and float16. Cast them, or call under torch.autocast."
        )
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"labels is {tuple(labels.shape)}, but hidden is {tuple(hidden.shape)}. Pass one shifted label per row."
        )
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise ValueError(f"labels is {labels.dtype}, but must hold integer token ids.")
    if mask is not None and mask.shape != labels.shape:
        raise ValueError(f"mask is {tuple(mask.shape)}, but must be shaped like labels, {tuple(labels.shape)}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {tuple(bias.shape)}, but weight has {weight.shape[0]} rows. Pass one value per row.")


def check_weight_grad(weight_grad: Tensor, weight: Tensor) -> None:
    check_tensors(weight=weight, weight_grad=weight_grad)
    if weight_grad.dtype != torch.float32 or weight_grad.shape != weight.shape:
        raise ValueError(
            f"weight_grad is {weight_grad.dtype} {tuple(weight_grad.shape)}, but must be float32 and shaped like "
            f"weight, {tuple(weight.shape)}."
        )
    if not weight_grad.is_contiguous():
        raise ValueError(f"weight_grad has the strides {weight_grad.stride()}, but must be contiguous.")
    if weight_grad.requires_grad:
        raise ValueError("weight_grad requires a gradient, but is added to in place. Pass the parameter's gradient.")


def _inv_temperature(temperature: float | Tensor, hidden: Tensor, labels: Tensor) -> Tensor:
    """Return 1 / temperature for each row, as float32 [N]. What was on the host stays there, to be checked."""
    if not isinstance(temperature, Tensor):
        if not LOWEST_TEMPERATURE <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but {TEMPERATURE_RULE}")
        return filled((labels.numel(),), 1 / temperature, torch.float32, "cpu")
    if temperature.requires_grad:
        raise ValueError("temperature requires a gradient, but gets none. Pass temperature.detach().")
    if temperature.dim() > 0 and not temperature.is_cpu:
        check_tensors(hidden=hidden, temperature=temperature)
    if not _broadcasts_to(temperature.shape, labels.shape):
        raise ValueError(
            f"temperature is {tuple(temperature.shape)}, which does not broadcast to labels, {tuple(labels.shape)}."
        )
    inverse = temperature.float().reciprocal()
    return inverse.expand(labels.shape).reshape(-1)


def _broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    if len(shape) > len(target):
        return False
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return all(size == 1 or size == target_size for size, target_size in aligned)
