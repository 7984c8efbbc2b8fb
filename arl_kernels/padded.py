"""`pack_actions`: from padded batches to the packed form that the losses take."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from arl_kernels.arguments import check_tensors


def pack_actions(mask: Tensor, *tensors: Tensor, segments: Literal["turns", "rows"] = "turns") -> tuple[Tensor, ...]:
    """Return `cu_seqlens`, then each tensor's entries where `mask` [B, L] is true. Gradients flow back.

    A tensor is [B, L, ...], or [B] or [B, 1] for one value per row. With `segments="turns"` each unbroken run
    of the mask is a segment; with `"rows"` each row is one. Whatever masked entries hold, NaN included, is dropped.
    """
    if segments not in ("turns", "rows"):
        raise ValueError(f"segments is {segments!r}, but must be 'turns' or 'rows'.")
    check_tensors(mask=mask, **{f"tensors[{i}]": tensor for i, tensor in enumerate(tensors)})
    if mask.dim() != 2:
        raise ValueError(f"mask is {tuple(mask.shape)}, but must be [batch, length].")
    mask = mask.bool()
    rows, columns = mask.nonzero(as_tuple=True)
    if segments == "rows":
        ends = mask.sum(1).cumsum(0)
    else:
        turn_goes_on = pad(mask, (0, 1))[rows, columns + 1]
        ends = (~turn_goes_on).nonzero()[:, 0] + 1
    cu_seqlens = pad(ends, (1, 0)).to(torch.int32)
    batch_size = mask.shape[0]

    def select(tensor: Tensor) -> Tensor:
        if tensor.shape[:2] == mask.shape:
            return tensor[rows, columns]
        if tensor.shape in ((batch_size,), (batch_size, 1)):
            return tensor.reshape(-1)[rows]
        raise ValueError(
            f"A tensor is {tuple(tensor.shape)}, but mask is {tuple(mask.shape)}. Pass [B, L, ...] or [B]."
        )

    packed = [select(tensor) for tensor in tensors]
    return cu_seqlens, *packed
