"""The torch backend, which runs on any device. The others replace its methods with kernels.

The letters are those of docs/kernels.md: z is a final logit, d = z - ref, and e = exp(d).
"""

import torch
from torch import Tensor

from arl_kernels.backends.objectives import segment_loss
from arl_kernels.records import Chunk, Head, RowPass, SegmentLoss, Terms, Tokens
from arl_kernels.sizes import ceil_div, round_up

ABSENT = -1e30  # stands for a column that is left out; finite, so that e * d is 0 and not NaN
FLOOR = -60.0  # smaller terms become 0, before they turn subnormal in a GEMM
TINY = 1e-37  # stands for an e of 0, whose log would be infinite
BLOCK_COLUMNS = 1024
GPU_SCRATCH_BLOCKS = 8  # a scratch copy then takes an eighth of the workspace, which the budget allows for
GPU_BLOCK_MULTIPLE = 256  # of its columns


class Backend:
    """The steps that a backend can speed up. forward.py and backward.py put them together."""

    def __str__(self) -> str:
        return "the slower torch kernels"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate a large buffer."""
        return torch.empty(shape, dtype=dtype, device=device)

    def workspace_shape(self, head: Head, rows: int) -> tuple[int, int, int]:
        """Return the workspace's lines, the cells in use on each, and the pitch between them."""
        return rows, len(head.weight), len(head.weight)

    def workspace_view(self, head: Head, rows: int, storage: Tensor) -> Tensor:
        """View flat storage as [rows, V], with the strides that `sweep` writes."""
        lines, used, pitch = self.workspace_shape(head, rows)
        return storage.as_strided((lines, used), (pitch, 1))

    def sweep(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None) -> Tensor:
        """Run the forward GEMM, and return [3, C]: the maximum of d = z - ref, and the sums of e and of e d.

        The label's column is left out. The workspace, if given, receives e = exp(d).
        """
        hidden = chunk.hidden.float()
        partials = []
        for start in range(0, len(head.weight), BLOCK_COLUMNS):
            columns = slice(start, start + BLOCK_COLUMNS)
            d = hidden @ head.weight[columns].float().T
            if head.bias is not None:
                d += head.bias[columns]
            d *= head.logit_scale
            if head.softcap is not None:
                d.div_(head.softcap).tanh_().mul_(head.softcap)
            d.mul_(chunk.inv_temperature[:, None]).sub_(ref[:, None]).clamp_(min=ABSENT)
            put_labels(d, chunk.labels - start, torch.full_like(ref, ABSENT))
            e = d.exp().masked_fill_(d < FLOOR, 0)
            top = d.amax(1)
            moment = d.mul_(e).sum(1)
            partials.append(torch.stack([top, e.sum(1), moment]))
            if workspace is not None:
                workspace[:, columns] = e
        return merge_partials(torch.stack(partials))

    def sweep_again(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None, wanted: Tensor) -> Tensor:
        """The same as `sweep`, but only the wanted rows, usually none, need a result."""
        if not wanted.any():
            return ref.new_zeros(3, len(ref))
        return self.sweep(head, chunk, ref, workspace)

    def backward_columns(self, head: Head, needs_scratch: bool) -> int:
        """How many columns the backward GEMMs take at a time. With `needs_scratch`, each block is first copied."""
        if not head.weight.is_cuda:
            return BLOCK_COLUMNS  # the second GEMM finds the block in cache
        vocab = len(head.weight)
        if not needs_scratch:
            return vocab
        return round_up(ceil_div(vocab, GPU_SCRATCH_BLOCKS), GPU_BLOCK_MULTIPLE)

    def row_pass(self, block: Tensor, rows: RowPass, dtype: torch.dtype) -> Tensor:
        """Return the logits' gradients for a block of the workspace. It works in place on one float32 copy."""
        log = block.to(torch.float32, copy=True).clamp_(min=TINY).log_()
        if rows.inv_cap is None:
            grads = log.mul_(rows.slope[:, None]).add_(rows.constant[:, None])
        else:
            grads = torch.addcmul(rows.constant[:, None], log, rows.slope[:, None])
            tanh = log.add_(rows.ref[:, None]).mul_(rows.inv_cap[:, None])
            cap_slope = tanh.square_().neg_().add_(1).clamp_(min=0)  # 1 - tanh²
            grads *= cap_slope
        return grads.mul_(block).to(dtype)

    def segment_loss(self, tokens: Tokens, bounds: Tensor, terms: Terms, scale: float) -> SegmentLoss:
        """Evaluate the loss and its gradients. `bounds` is int64 from 0 to A, and `scale` is 1 / the denominator."""
        return segment_loss(tokens, bounds, terms, scale)


def steady_sum(values: Tensor, dim: int) -> Tensor:
    """A sum that gives a row the same bits in a chunk of any size.

    CUDA chooses the order of a sum by the tensor's shape. In float64 the order no longer shows.
    """
    dtype = torch.float64 if values.is_cuda else None
    return values.sum(dim, dtype=dtype).float()


def merge_partials(partials: Tensor) -> Tensor:
    """Reduce the statistics of column tiles, [tiles, 3, C], to [3, C]."""
    top = partials[:, :1].amax(0)
    sums = steady_sum(partials[:, 1:], 0)
    return torch.cat([top, sums])


def put_labels(block: Tensor, labels: Tensor, values: Tensor) -> None:
    """Write each row's value into its label's column, where the block has that column. Needs no host sync."""
    rows = torch.arange(len(block), device=block.device)
    columns = labels.clamp(0, block.shape[1] - 1)
    in_block = columns == labels
    # Not scatter_, which on a CPU copies a whole bf16 block to float32.
    block[rows, columns] = torch.where(in_block, values.to(block.dtype), block[rows, columns])
