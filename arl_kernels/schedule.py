"""Walks a call's scored rows in chunks that fit the workspace."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from arl_kernels import backends, forward
from arl_kernels.arguments import IGNORED, LOWEST_TEMPERATURE, TEMPERATURE_RULE, HeadCall
from arl_kernels.gradients import Gradients, halves_of
from arl_kernels.records import Chunk, Head, RowStats, Source, Upstream
from arl_kernels.transfers import to_device

CPU_WORKSPACE_BYTES = 256 << 20
GPU_WORKSPACE_BYTES = 1 << 30
CPU_TILE_ROWS = 64
GPU_TILE_ROWS = 128
NUM_STATS = len(RowStats._fields)


def workspace_budget(call: HeadCall) -> int:
    return call.workspace_bytes or (CPU_WORKSPACE_BYTES if call.hidden.is_cpu else GPU_WORKSPACE_BYTES)


def scored_rows(call: HeadCall, labels: Tensor, inv_temperature: Tensor) -> Tensor:
    """Check the host's copies of the labels and temperatures, and return the rows that need work, as int64."""
    rows = (labels != IGNORED).nonzero()[:, 0]
    scored_labels = labels[rows]
    out_of_range = (scored_labels < 0) | (scored_labels >= call.vocab_size)
    if out_of_range.any():
        position = int(rows[out_of_range][0])
        raise ValueError(
            f"labels holds {int(labels[position])} at flat position {position}, but the vocabulary has "
            f"{call.vocab_size} ids. Use {IGNORED} for a position that should not be scored."
        )
    inv_temperature = inv_temperature[rows]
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
        first_id = 0 if self.group is None else self.group.rank() * len(call.weight)
        real_rows = max(0, call.vocab_size - first_id)  # any later rows of this shard are padding
        self.head = Head(
            weight=call.weight[:real_rows].contiguous(),
            bias=None if call.bias is None else call.bias[:real_rows].float().contiguous(),
            logit_scale=call.logit_scale,
            softcap=call.softcap,
            first_id=first_id,
        )
        self._source = Source(
            hidden=call.hidden,
            labels=to_device(call.labels.contiguous(), self.device),
            inv_temperature=to_device(call.inv_temperature.contiguous(), self.device),
        )
        self.chunk_rows = self._rows_within_budget(kept=False)
        self.kept_rows = self._rows_within_budget(kept=True)  # of a workspace that must outlive its backward pass

    def _rows_within_budget(self, *, kept: bool) -> int:
        """The most rows of a chunk: whole tiles where more than one fits, and never less than one row."""
        # The weight with its padding, so that every rank plans the same chunks.
        rows = self.backend.rows_within(workspace_budget(self.call), self.call.weight, kept=kept)
        tile_rows = GPU_TILE_ROWS if self.device.type == "cuda" else CPU_TILE_ROWS
        if rows > tile_rows:
            return rows - rows % tile_rows
        return max(1, rows)

    def new_storage(self, rows: int) -> Tensor:
        """A workspace for chunks of this many rows, up to the budget."""
        lines, _, pitch = self.backend.workspace_shape(self.head, min(rows, self.chunk_rows))
        return self.backend.new_workspace(lines * pitch, self.head.workspace_dtype, self.device)

    def kept_storage(self, rows: int) -> Tensor:
        """A workspace for one chunk, which an op returns."""
        lines, used, pitch = self.backend.workspace_shape(self.head, rows)
        if lines * pitch == 0:  # a shard of padding must follow the others' schedule, and empty means not kept
            return self.head.weight.new_zeros(1, dtype=self.head.workspace_dtype)
        storage = self.backend.new_workspace(lines * pitch, self.head.workspace_dtype, self.device)
        storage.view(lines, pitch)[:, used:] = 0  # the same inputs must give the same bits
        return storage

    def gather(self, rows: Tensor) -> Chunk:
        return self.backend.gather(self.head, self._source, rows)

    def score_chunk(self, chunk: Chunk, stats: Tensor, storage: Tensor | None) -> None:
        """Fill `stats` [NUM_STATS, C], and the storage if there is one."""
        workspace = None if storage is None else self._view(chunk, storage)
        forward.score(self.backend, self.head, chunk, workspace, self.group, RowStats(*stats))

    def score(self, rows: Tensor, stats: Tensor) -> None:
        """Fill `stats` for any number of rows."""
        for span in self._spans(rows):
            self.score_chunk(self.gather(rows[span]), stats[:, span], None)

    def scatter(self, values: Tensor, rows: Tensor) -> Tensor:
        """Spread the scored rows' values [..., len(rows)] over all of the call's rows. The others get 0."""
        return values.new_zeros(*values.shape[:-1], len(self.call.labels)).index_copy_(-1, rows, values)

    def new_gradients(
        self, wanted: list[bool], dtype: torch.dtype, num_scored: int, weight_grad: Tensor | None
    ) -> Gradients:
        """Allocate those of the hidden, weight and bias gradients that are wanted. The first two end in `dtype`."""
        call = self.call
        wants_hidden, wants_weight, wants_bias = wanted
        grads = Gradients(head=self.head, dtype=dtype, budget=workspace_budget(call))
        if wants_hidden:
            allocate = call.hidden.new_empty if num_scored == len(call.hidden) else call.hidden.new_zeros
            grads.hidden = allocate(call.hidden.shape, dtype=dtype)
        if weight_grad is not None:
            grads.add_weight_to(weight_grad)
        elif wants_weight:
            grads.weight = self._new_weight_parts(dtype, one_chunk=num_scored <= self.chunk_rows)
        if wants_bias:
            grads.bias = call.weight.new_zeros(len(call.weight), dtype=torch.float32)
        return grads

    def _new_weight_parts(self, dtype: torch.dtype, *, one_chunk: bool) -> list[Tensor]:
        """Several chunks add up in float32. A lone one's GEMM writes the result, where it has that dtype."""
        weight = self.call.weight
        is_final = dtype == weight.dtype == self.head.workspace_dtype and (one_chunk or dtype == torch.float32)
        if is_final:
            return [self.backend.new_gradient(weight.shape, dtype, self.device)]
        vocab, width = weight.shape
        return [self.backend.new_gradient((rows, width), torch.float32, self.device) for rows in halves_of(vocab)]

    def backpropagate_chunk(
        self, chunk: Chunk, stats: Tensor, storage: Tensor, upstream: Upstream, into: Gradients, *, kept: bool = False
    ) -> None:
        """Add a chunk's gradients to `into`, from the storage that it filled. Unless `kept`, that is used up."""
        plan = self.backend.plan_gradients(self.head, chunk, RowStats(*stats), upstream)
        workspace = self._view(chunk, storage)
        unscaled = self.backend.backward_gemms(self.head, chunk, workspace, plan, into, kept=kept)
        into.started = True
        if unscaled is None or into.hidden is None:
            return
        if self.group is not None:
            dist.all_reduce(unscaled, group=self.group)
        self.backend.store_rows(unscaled, plan.scale, chunk.rows, into.hidden)

    def recompute(self, rows: Tensor, stats: Tensor, storage: Tensor, upstream: Upstream, into: Gradients) -> None:
        """Add the gradients of any number of rows to `into`, filling the storage again for each chunk."""
        for span in self._spans(rows):
            chunk = self.gather(rows[span])
            forward.refill(self.backend, self.head, chunk, RowStats(*stats[:, span]), self._view(chunk, storage))
            self.backpropagate_chunk(chunk, stats[:, span], storage, upstream.between(span), into)

    def _spans(self, rows: Tensor) -> Iterator[slice]:
        for start in range(0, len(rows), self.chunk_rows):
            yield slice(start, start + self.chunk_rows)

    def _view(self, chunk: Chunk, storage: Tensor) -> Tensor:
        return self.backend.workspace_view(self.head, len(chunk.hidden), storage)
