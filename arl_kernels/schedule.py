"""Walks a call's scored rows in chunks that fit the workspace."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from arl_kernels import backends, backward, forward
from arl_kernels.arguments import IGNORED, LOWEST_TEMPERATURE, TEMPERATURE_RULE, HeadCall
from arl_kernels.backward import Gradients
from arl_kernels.records import Chunk, Head, RowStats

CPU_WORKSPACE_BYTES = 256 << 20
GPU_WORKSPACE_BYTES = 1 << 30
NUM_STATS = len(RowStats._fields)


def scored_rows(call: HeadCall) -> Tensor:
    """Check the labels and temperatures, and return the rows that need work, as int64 on the host."""
    labels = call.labels.cpu()
    rows = (labels != IGNORED).nonzero()[:, 0]
    wrong = rows[(labels[rows] < 0) | (labels[rows] >= call.vocab_size)]
    if len(wrong):
        raise ValueError(
            f"labels holds {int(labels[wrong[0]])} at flat position {int(wrong[0])}, but the vocabulary has "
            f"{call.vocab_size} ids. Use {IGNORED} for a position that should not be scored."
        )
    inv_temperature = call.inv_temperature.cpu()[rows]
    if not ((inv_temperature > 0) & (inv_temperature <= 1 / LOWEST_TEMPERATURE)).all():
        raise ValueError(f"At every scored position, temperature {TEMPERATURE_RULE}")
    if call.softcap is None and (inv_temperature * abs(call.logit_scale) > 1 / LOWEST_TEMPERATURE).any():
        raise ValueError(f"logit_scale / temperature must be at most {1 / LOWEST_TEMPERATURE:g}. Raise temperature.")
    return rows


class Schedule:
    """Statistics and upstream gradients are indexed like the scored rows that a method is given."""

    def __init__(self, call: HeadCall) -> None:
        self.call = call
        self.device = call.hidden.device
        self.backend = backends.choose(call.backend, self.device)
        self.group = _resolve_process_group(call.group_name) if call.group_name else None  # type: ignore[arg-type]
        self.first_id = 0 if self.group is None else self.group.rank() * len(call.weight)
        real = max(0, call.vocab_size - self.first_id)
        self.head = Head(
            weight=call.weight[:real].contiguous(),
            bias=None if call.bias is None else call.bias[:real].float().contiguous(),
            logit_scale=call.logit_scale,
            softcap=call.softcap,
        )
        self.chunk_rows = self._rows_within_budget()

    def _rows_within_budget(self) -> int:
        call = self.call
        budget = call.workspace_bytes or (CPU_WORKSPACE_BYTES if self.device.type == "cpu" else GPU_WORKSPACE_BYTES)
        columns, width = call.weight.shape  # padding included, so that every rank plans the same chunks
        # Beside the exponentials: the row pass's block or the tiles' statistics, and copies of the hidden row.
        row_bytes = columns * self.head.workspace_dtype.itemsize * 9 // 8 + 20 * width
        rows = budget // row_bytes
        tile = 128 if self.device.type == "cuda" else 64
        return rows - rows % tile if rows > tile else max(1, rows)

    def new_storage(self, rows: int) -> Tensor:
        """Allocate a workspace for chunks of this many rows, up to the budget."""
        lines, used, pitch = self.backend.workspace_shape(self.head, min(rows, self.chunk_rows)) if rows else (0, 0, 0)
        storage = self.backend.empty((lines * pitch,), self.head.workspace_dtype, self.device)
        storage.view(lines, pitch)[:, used:] = 0  # an op may return it, and the same inputs must give the same bits
        return storage

    def score(self, rows: Tensor, storage: Tensor | None) -> Tensor:
        """Return [NUM_STATS, len(rows)]. With storage, the rows must fit in one chunk."""
        stats = torch.empty(NUM_STATS, len(rows), dtype=torch.float32, device=self.device)
        for span, chunk in self._chunks(rows):
            workspace = None if storage is None else self._view(chunk, storage)
            stats[:, span] = torch.stack(forward.score(self.backend, self.head, chunk, workspace, self.group))
        return stats

    def new_gradients(self, wanted: list[bool], hidden_dtype: torch.dtype) -> Gradients:
        call, (hidden, weight, bias) = self.call, wanted
        return Gradients(
            hidden=call.hidden.new_zeros(call.hidden.shape, dtype=hidden_dtype) if hidden else None,
            weight=self.backend.empty(call.weight.shape, torch.float32, self.device) if weight else None,
            bias=call.weight.new_zeros(len(call.weight), dtype=torch.float32) if bias else None,
        )

    def backpropagate(
        self,
        rows: Tensor,
        stats: Tensor,
        storage: Tensor,
        grad_logprobs: Tensor,
        grad_entropy: Tensor | None,
        into: Gradients,
        *,
        filled: bool,
    ) -> None:
        """Add these rows' gradients to `into`. Unless `score` filled the storage, recompute it chunk by chunk."""
        for span, chunk in self._chunks(rows):
            workspace, row_stats = self._view(chunk, storage), RowStats(*stats[:, span])
            if not filled:
                forward.refill(self.backend, self.head, chunk, row_stats, workspace)
            upstream = grad_logprobs[span], None if grad_entropy is None else grad_entropy[span]
            grad = backward.backpropagate(self.backend, self.head, chunk, row_stats, workspace, *upstream, into)
            if grad is not None and into.hidden is not None:
                if self.group is not None:
                    dist.all_reduce(grad, group=self.group)
                into.hidden[rows[span]] = grad.to(into.hidden.dtype)

    def finish(self, grads: Gradients) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden, weight and bias gradients. One that was not wanted is empty."""
        if grads.weight is not None:
            grads.weight[len(self.head.weight) if grads.started else 0 :] = 0
        hidden, weight, bias = (
            torch.empty(0, dtype=torch.float32, device=self.device) if grad is None else grad
            for grad in (grads.hidden, grads.weight, grads.bias)
        )
        return hidden, weight, bias

    def _chunks(self, rows: Tensor) -> Iterator[tuple[slice, Chunk]]:
        call = self.call
        for start in range(0, len(rows), self.chunk_rows):
            span = slice(start, start + self.chunk_rows)
            at = rows[span]
            yield (
                span,
                Chunk(
                    hidden=call.hidden.index_select(0, at),
                    labels=call.labels[at] - self.first_id,
                    inv_temperature=call.inv_temperature[at],
                ),
            )

    def _view(self, chunk: Chunk, storage: Tensor) -> Tensor:
        return self.backend.workspace_view(self.head, len(chunk.hidden), storage)
