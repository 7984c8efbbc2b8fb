"""Streams whole turns through the forward GEMM, the loss and both backward GEMMs."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from arl_kernels.arguments import HeadCall
from arl_kernels.gradients import Gradients
from arl_kernels.loss_arguments import LossCall
from arl_kernels.loss_plan import LossPlan, with_host_values
from arl_kernels.records import NUM_SUMS, RowStats, Upstream
from arl_kernels.schedule import NUM_STATS, Schedule, scored_rows
from arl_kernels.transfers import to_device


class _Turns(NamedTuple):
    """Whole turns that are scored together."""

    span: slice  # among the scored rows
    bounds: Tensor  # counted from the span's start


def saved_dtype(call: HeadCall) -> torch.dtype:
    """The dtype in which the gradients wait for the backward pass. In float16 they would underflow unscaled."""
    return torch.float32 if call.hidden.dtype == torch.float16 else call.hidden.dtype


class Stream:
    """One call of the fused loss. It plans on the host, with at most one sync, and then only queues work."""

    def __init__(self, head: HeadCall, loss: LossCall, loss_scale: Tensor | None) -> None:
        self._schedule = Schedule(head)
        self._loss_scale = loss_scale
        loss, host_values = with_host_values(loss, head.inv_temperature, head.labels)
        inv_temperature, labels = host_values
        rows = scored_rows(head, labels, inv_temperature)
        self._plan = LossPlan(loss, rows)
        self._rows, self._turns = _upload(rows, self._plan.bounds, self._schedule)

        self._stats = head.new_floats(NUM_STATS, len(rows))
        results = RowStats(*self._stats)  # filled in place, turn by turn
        entropy = results.entropy if self._plan.terms.entropy_coef else None
        self._tokens = self._plan.tokens(results.logprob, entropy, self._rows if len(rows) < len(labels) else None)

    def run(self, wanted: list[bool], weight_grad: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the loss, its sums, the rows' statistics [NUM_STATS, A], and what `Gradients.finish` does."""
        schedule = self._schedule
        grads = schedule.new_gradients(wanted, saved_dtype(schedule.call), len(self._rows), weight_grad)
        needs_gradients = any(wanted) or weight_grad is not None
        longest = max((turns.span.stop - turns.span.start for turns in self._turns), default=0)
        storage = schedule.new_storage(longest) if needs_gradients else None
        sums = [self._take(turns, storage, grads) for turns in self._turns]
        del storage  # the rounding below takes its room

        loss, totals = self._plan.finish(torch.cat(sums) if sums else self._stats.new_zeros(0, NUM_SUMS))
        has_gaps = len(self._rows) < len(schedule.call.labels)
        stats = schedule.scatter(self._stats, self._rows) if has_gaps else self._stats
        return loss, totals, stats, *grads.finish()

    def _take(self, turns: _Turns, storage: Tensor | None, grads: Gradients) -> Tensor:
        """Return these turns' sums. With storage, also add their gradients."""
        schedule = self._schedule
        rows = self._rows[turns.span]
        stats = self._stats[:, turns.span]
        chunk = schedule.gather(rows) if len(rows) <= schedule.chunk_rows else None
        if chunk is None:
            schedule.score(rows, stats)
        else:
            schedule.score_chunk(chunk, stats, storage)

        tokens = self._tokens.between(turns.span.start, turns.span.stop)
        result = schedule.backend.segment_loss(tokens, turns.bounds, self._plan.terms, self._plan.scale)
        if storage is None:
            return result.sums

        grad_entropy = None if tokens.entropy is None else result.grad_entropy
        upstream = Upstream(result.grad_logprobs, grad_entropy, self._loss_scale)
        if chunk is None:
            schedule.recompute(rows, stats, storage, upstream, grads)
        else:
            schedule.backpropagate_chunk(chunk, stats, storage, upstream, grads)
        return result.sums


def _upload(rows: Tensor, bounds: Tensor, schedule: Schedule) -> tuple[Tensor, list[_Turns]]:
    """Deal the turns into chunks, and send the rows and every chunk's bounds to the device in one copy."""
    starts = bounds.tolist()
    ranges = [
        (first, end) for first, end in _whole_segments(starts, schedule.chunk_rows) if starts[first] < starts[end]
    ]
    pieces = [rows] + [bounds[first : end + 1] - starts[first] for first, end in ranges]
    device_rows, *local_bounds = to_device(torch.cat(pieces), schedule.device).split([len(piece) for piece in pieces])
    spans = [slice(starts[first], starts[end]) for first, end in ranges]
    return device_rows, [_Turns(*pair) for pair in zip(spans, local_bounds, strict=True)]


def _whole_segments(starts: list[int], limit: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of segments that have at most `limit` scored rows. A longer segment has a range to itself."""
    num_segments = len(starts) - 1
    first = 0
    while first < num_segments:
        end_that_fits = bisect_right(starts, starts[first] + limit) - 1
        end = max(first + 1, end_that_fits)
        yield first, end
        first = end
