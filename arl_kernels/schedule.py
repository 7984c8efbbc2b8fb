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
CPU_TILE_ROWS = 64
GPU_TILE_ROWS = 128
HIDDEN_COPY_BYTES = 20  # for each entry of a hidden row: its copies and its gradient
NUM_STATS = len(RowStats._fields)


def scored_rows(call: HeadCall) -> Tensor:
    """Check the labels and temperatures, and return the rows that need work, as int64 on the host."""
    labels = call.labels.cpu()
    rows = (labels != IGNORED).nonzero()[:, 0]
    scored_labels = labels[rows]
    out_of_range = (scored_labels < 0) | (scored_labels >= call.vocab_size)
    if out_of_range.any():
        position = int(rows[out_of_range][0])
        raise ValueError(
            f"labels holds {int(labels[position])} at flat position {position}, but the vocabulary has "
            f"{call.vocab_size} ids. Use {IGNORED} for a position that should not be scored."
        )
    inv_temperature = call.inv_temperature.cpu()[rows]
    largest_gain = 1 / LOWEST_TEMPERATURE
    in_range = (inv_temperature > 0) & (inv_temperature <= largest_gain)
    if not in_range.all():
        raise ValueError(f"At every scored position, temperature {TEMPERATURE_RULE}")
    if call.softcap is None and (inv_temperature * abs(call.logit_scale) > largest_gain).any():
        raise ValueError(f"logit_scale / temperature must be at most {largest_gain:g}. Raise temperature.")
    return rows


class Schedule:
    """Runs one call's forward and backward passes, a chunk of rows at a time.

    Statistics and upstream gradients are indexed like the scored rows that a method is given.
    """

    def __init__(self, call: HeadCall) -> None:
        self.call = call
        self.device = call.hidden.device
        self.backend = backends.choose(call.backend, self.device)
        self.group = _resolve_process_group(call.group_name) if call.group_name else None  # type: ignore[arg-type]
        self.first_id = 0 if self.group is None else self.group.rank() * len(call.weight)
        real_rows = max(0, call.vocab_size - self.first_id)  # any later rows of this shard are padding
        self.head = Head(
            weight=call.weight[:real_rows].contiguous(),
            bias=None if call.bias is None else call.bias[:real_rows].float().contiguous(),
            logit_scale=call.logit_scale,
            softcap=call.softcap,
        )
        self.chunk_rows = self._rows_within_budget()

    def _rows_within_budget(self) -> int:
        """The most rows of a chunk: whole tiles where more than one fits, and never less than one row."""
        default_budget = CPU_WORKSPACE_BYTES if self.device.type == "cpu" else GPU_WORKSPACE_BYTES
        budget = self.call.workspace_bytes or default_budget
        columns, width = self.call.weight.shape  # padding included, so that every rank plans the same chunks
        exponential_bytes = columns * self.head.workspace_dtype.itemsize
        scratch_bytes = exponential_bytes // 8  # the row pass's block, or the tiles' statistics
        rows = budget // (exponential_bytes + scratch_bytes + HIDDEN_COPY_BYTES * width)
        tile_rows = GPU_TILE_ROWS if self.device.type == "cuda" else CPU_TILE_ROWS
        if rows > tile_rows:
            return rows - rows % tile_rows
        return max(1, rows)

    def new_storage(self, rows: int) -> Tensor:
        """Allocate a workspace for chunks of this many rows, up to the budget."""
        if rows == 0:
            return self.backend.empty((0,), self.head.workspace_dtype, self.device)
        lines, used, pitch = self.backend.workspace_shape(self.head, min(rows, self.chunk_rows))
        storage = self.backend.empty((lines * pitch,), self.head.workspace_dtype, self.device)
        storage.view(lines, pitch)[:, used:] = 0  # an op may return it, and the same inputs must give the same bits
        return storage

    def score(self, rows: Tensor, storage: Tensor | None) -> Tensor:
        """Return [NUM_STATS, len(rows)]. With storage, the rows must fit in one chunk."""
        stats = torch.empty(NUM_STATS, len(rows), dtype=torch.float32, device=self.device)
        for span, chunk in self._chunks(rows):
            workspace = None if storage is None else self._view(chunk, storage)
            row_stats = forward.score(self.backend, self.head, chunk, workspace, self.group)
            stats[:, span] = torch.stack(row_stats)
        return stats

    def scatter(self, values: Tensor, rows: Tensor) -> Tensor:
        """Spread the scored rows' values over all of the call's rows. The others get 0."""
        return values.new_zeros(len(self.call.labels)).index_copy_(0, rows, values)

    def new_gradients(self, wanted: list[bool], hidden_dtype: torch.dtype) -> Gradients:
        """Allocate those of the hidden, weight and bias gradients that are wanted."""
        call = self.call
        wants_hidden, wants_weight, wants_bias = wanted
        return Gradients(
            hidden=call.hidden.new_zeros(call.hidden.shape, dtype=hidden_dtype) if wants_hidden else None,
            weight=self.backend.empty(call.weight.shape, torch.float32, self.device) if wants_weight else None,
            bias=call.weight.new_zeros(len(call.weight), dtype=torch.float32) if wants_bias else None,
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
            workspace = self._view(chunk, storage)
            row_stats = RowStats(*stats[:, span])
            if not filled:
                forward.refill(self.backend, self.head, chunk, row_stats, workspace)
            chunk_grad_entropy = None if grad_entropy is None else grad_entropy[span]
            grad_hidden = backward.backpropagate(
                self.backend, self.head, chunk, row_stats, workspace, grad_logprobs[span], chunk_grad_entropy, into
            )
            if grad_hidden is None or into.hidden is None:
                continue
            if self.group is not None:
                dist.all_reduce(grad_hidden, group=self.group)
            into.hidden[rows[span]] = grad_hidden.to(into.hidden.dtype)

    def finish(self, grads: Gradients) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden, weight and bias gradients. One that was not wanted is empty."""
        if grads.weight is not None:
            written_rows = len(self.head.weight) if grads.started else 0
            grads.weight[written_rows:] = 0
        return self._or_empty(grads.hidden), self._or_empty(grads.weight), self._or_empty(grads.bias)

    def _or_empty(self, grad: Tensor | None) -> Tensor:
        """An op cannot return None."""
        return torch.empty(0, dtype=torch.float32, device=self.device) if grad is None else grad

    def _chunks(self, rows: Tensor) -> Iterator[tuple[slice, Chunk]]:
        """Yield each chunk, with its place among `rows`."""
        for start in range(0, len(rows), self.chunk_rows):
            span = slice(start, start + self.chunk_rows)
            yield span, self._gather(rows[span])

    def _gather(self, rows: Tensor) -> Chunk:
        return Chunk(
            hidden=self.call.hidden.index_select(0, rows),
            labels=self.call.labels[rows] - self.first_id,
            inv_temperature=self.call.inv_temperature[rows],
        )

    def _view(self, chunk: Chunk, storage: Tensor) -> Tensor:
        return self.backend.workspace_view(self.head, len(chunk.hidden), storage)
