"""The builtin engine's KV cache: a trie of tokens, and the attention function that reads it."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from arl_kernels.backends.cpu_decoding import Paths
from arl_trainer.models.architecture import refuse_extras

MAX_GATHERED = 1 << 16  # keys that one attention call copies out of the cache
FREE_PAIRS = 1 << 14  # padding that costs less than another call would


class Run(NamedTuple):
    """Tokens to compute: the last `length` of a path."""

    path: array[int]  # the slots from the root; an array, since each decoding step copies it whole
    length: int


@dataclass(frozen=True, slots=True, eq=False)
class _Bucket:
    """R runs of like size, padded to Q queries and K keys."""

    queries: Tensor  # [R, Q] offsets into the pass's tokens
    keys: Tensor  # [R, K] slots
    visible: Tensor  # [R, 1, Q, K]
    real: Tensor  # flat offsets into [R, Q] of the queries that are not padding


class PrefixCache:
    """Each distinct prefix's last token has one slot, so a shared prefix is computed and stored once."""

    def __init__(self, capacity: int, device: torch.device, *, native: bool) -> None:
        self.capacity, self._device, self._native = capacity, device, native
        self._slots: dict[tuple[int, int], int] = {}
        self.tokens: list[int] = []
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, [slots, heads, dim]
        self._written = torch.empty(0)
        self._buckets: list[_Bucket] = []
        self._tip_rows = torch.empty(0)  # the pass's runs of one token, if the C++ kernel takes them
        self._tips: Paths | None = None

    def clear(self) -> None:
        self._slots.clear()
        self.tokens.clear()
        self._layers.clear()

    def match(self, tokens: Sequence[int]) -> array[int]:
        """The slots of the longest prefix that has some."""
        path, slot = array("i"), -1
        for token in tokens:
            slot = self._slots.get((slot, token), -1)
            if slot < 0:
                break
            path.append(slot)
        return path

    def grow(self, path: array[int], tokens: Sequence[int]) -> None:
        """Extend a path by tokens. New slots are numbered in order, and hold nothing until a pass writes them."""
        for token in tokens:
            path.append(self._slots.setdefault((path[-1] if path else -1, token), len(self.tokens)))
            if path[-1] == len(self.tokens):
                self.tokens.append(token)

    @contextmanager
    def computing(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, Tensor]]:
        """Route the model's attention here for one pass over the runs, and give its token ids and positions [1, T]."""
        slots = [slot for run in runs for slot in run.path[-run.length :]]
        positions = [depth for run in runs for depth in range(len(run.path) - run.length, len(run.path))]
        self._written = torch.tensor(slots, device=self._device)
        starts = np.cumsum([0, *(run.length for run in runs)])
        lone = [number for number, run in enumerate(runs) if run.length == 1 and self._native]
        self._tip_rows = torch.from_numpy(starts[lone])
        self._tips = Paths([runs[number].path for number in lone]) if lone else None
        groups = _like_sizes(runs, set(range(len(runs))) - set(lone))
        self._buckets = [self._pad([runs[i] for i in members], starts[members]) for members in groups]
        token = _ACTIVE.set(self)
        try:
            inputs = torch.tensor([[self.tokens[slot] for slot in slots], positions], device=self._device)
            yield inputs[:1], inputs[1:]
        finally:
            _ACTIVE.reset(token)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Store the pass's keys and values, then attend along each path. Every tensor is [T, heads, dim]."""
        keys, values = self._layer(layer, key, value)
        keys.index_copy_(0, self._written, key)
        values.index_copy_(0, self._written, value)
        if self._tips and not self._buckets:
            return self._tips.attend(query, keys, values, scale)
        out = query.new_empty(*query.shape[:2], value.shape[2])
        if self._tips:
            out[self._tip_rows] = self._tips.attend(query.index_select(0, self._tip_rows), keys, values, scale)
        for bucket in self._buckets:
            asked, seen, content = [
                source.index_select(0, at.flatten()).unflatten(0, at.shape).transpose(1, 2)
                for source, at in ((query, bucket.queries), (keys, bucket.keys), (values, bucket.keys))
            ]
            if query.is_cuda:  # with a mask and grouped heads, CUDA would build the whole score matrix
                seen, content = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (seen, content))
            result = scaled_dot_product_attention(asked, seen, content, bucket.visible, scale=scale, enable_gqa=True)
            out[bucket.queries.flatten()[bucket.real]] = result.transpose(1, 2).flatten(0, 1)[bucket.real]
        return out

    def _layer(self, layer: int, *like: Tensor) -> tuple[Tensor, Tensor]:
        stored = self._layers.get(layer) or (like[0][:0], like[1][:0])
        if len(stored[0]) < len(self.tokens):
            size = min(self.capacity, 2 * len(self.tokens))
            keys, values = (torch.cat([old, old.new_empty(size - len(old), *old.shape[1:])]) for old in stored)
            stored = self._layers[layer] = keys, values
        return stored

    def _pad(self, runs: list[Run], starts: np.ndarray) -> _Bucket:
        counts, lengths = np.array([(run.length, len(run.path)) for run in runs]).T[:, :, None]
        steps = np.minimum(np.arange(counts.max()), counts - 1)  # padding repeats a real query, and a real key
        keys = np.empty((len(runs), lengths.max()), dtype=np.int64)
        for row, run in zip(keys, runs, strict=True):
            row[: len(run.path)], row[len(run.path) :] = run.path, run.path[0]
        real = np.flatnonzero(np.arange(counts.max()) < counts)
        queries, slots, depths, kept = (
            torch.from_numpy(values).to(self._device)
            for values in (starts[:, None] + steps, keys, lengths - counts + steps, real)
        )
        visible = torch.arange(keys.shape[1], device=self._device) <= depths[:, None, :, None]
        return _Bucket(queries, slots, visible, kept)


def _like_sizes(runs: Sequence[Run], numbers: set[int]) -> Iterator[list[int]]:
    """Group these runs so that padding at most doubles a group's work."""
    members: list[int] = []
    needed = longest = 0
    for number in sorted(numbers, key=lambda i: (runs[i].length, len(runs[i].path), i)):
        count, length = runs[number].length, len(runs[number].path)
        gathered = (len(members) + 1) * max(longest, length)
        if members and (gathered > MAX_GATHERED or gathered * count > 2 * (needed + count * length) + FREE_PAIRS):
            yield members
            members, needed, longest = [], 0, 0
        members.append(number)
        needed, longest = needed + count * length, max(longest, length)
    if members:
        yield members


_ACTIVE: ContextVar[PrefixCache] = ContextVar("prefix_cache")


def cached_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: [1, heads, T, dim] in, and [1, T, heads, dim] out."""
    refuse_extras(options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return _ACTIVE.get().attend(module.layer_idx, query, key, value, scaling)[None], None
