"""Saves and loads rectangular chunks of tensors in torch.distributed.checkpoint's format, which fits any layout.

Each rank writes its own files with no collective, so that it can do so whenever it likes. The index follows.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from arl_trainer.core.ranks import Ranks
from arl_trainer.core.snapshot import Snapshot, naming_the_cause
from arl_trainer.models.weight_files import SHARD_BYTES, host_copy

_Written = tuple[dcp.SavePlan, list[WriteResult]]  # what one file holds, and where


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Chunk:
    """A part of a stored tensor."""

    key: str
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: Tensor  # a view of the live tensor, with as many dimensions as the whole

    @property
    def bounds(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


def whole_chunk(key: str, tensor: Tensor) -> Chunk:
    return Chunk(key=key, whole_shape=tuple(tensor.shape), offsets=(0,) * tensor.dim(), values=tensor)


def rectangles(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a range of a flattened tensor into rectangles, in order, and yield each one's corner and shape.

    A matrix has at most three: the end of a row, whole rows, and the start of a row.
    """
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        # The first dimension along which a whole slice begins here, and fits in what is left.
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        slices = min((stop - start) // strides[dim], shape[dim] - corner[dim])
        yield corner, (*[1] * dim, slices, *shape[dim + 1 :])
        start += slices * strides[dim]


def share_of(chunks: Iterable[Chunk], rank: int, size: int) -> list[Chunk]:
    """Deal out chunks that all of these ranks hold, so that each writes about as many bytes."""
    loads = [0] * size
    own = []
    for chunk in chunks:
        lightest = loads.index(min(loads))
        loads[lightest] += chunk.values.nbytes
        if lightest == rank:
            own.append(chunk)
    return own


def save_chunks(chunks: Iterable[Chunk], folder: Path, snapshot: Snapshot) -> None:
    """Copy these chunks to the host. Between them, the ranks must pass each entry of each tensor exactly once."""
    written: list[_Written] = []

    def write_file(copies: list[Chunk], number: int) -> None:
        written.append(_write_file(copies, folder, number))

    def write_index(ranks: Ranks) -> None:
        every_file = [file for files in ranks.gather_on_first(written) for file in files]
        ranks.agreed(partial(_write_index, every_file, folder))

    for count, group in enumerate(_by_file(chunks)):
        number = count * snapshot.size + snapshot.rank
        nbytes = sum(chunk.values.nbytes for chunk in group)
        snapshot.add_file(partial(write_file, list(map(_on_host, group)), number), nbytes)
    snapshot.add_index(write_index)


def load_chunks(chunks: Iterable[Chunk], folder: Path) -> None:
    """Fill these chunks in place, with one stored chunk in host memory at a time. Every rank calls this."""
    dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_Reader(chunks))


def _on_host(chunk: Chunk) -> Chunk:
    return replace(chunk, values=host_copy(chunk.values))


def _by_file(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    group: list[Chunk] = []
    nbytes = 0
    for chunk in chunks:
        if group and nbytes + chunk.values.nbytes > SHARD_BYTES:
            yield group
            group = []
            nbytes = 0
        group.append(chunk)
        nbytes += chunk.values.nbytes
    if group:
        yield group


def _write_file(chunks: list[Chunk], folder: Path, number: int) -> _Written:
    planner = _Writer(chunks)
    storage = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # or it would start a CUDA stream
    storage.set_up_storage_writer(False, rank=number, use_collectives=False)  # the "rank" only names the file
    plan = storage.prepare_local_plan(planner.create_local_plan())
    return plan, storage.write_data(plan, planner).wait()


@naming_the_cause()
def _write_index(files: list[_Written], folder: Path) -> None:
    _, index = create_default_global_save_plan([plan for plan, _ in files])
    for key, stored in index.state_dict_metadata.items():
        assert isinstance(stored, dcp.TensorStorageMetadata)
        entries = sum(chunk.sizes.numel() for chunk in stored.chunks)
        if entries != stored.size.numel():
            raise ValueError(f"the ranks saved {entries} entries of {key}, which has {stored.size.numel()}")
    dcp.FileSystemWriter(folder).finish(index, [results for _, results in files])


class _Writer(dcp.DefaultSavePlanner):
    def __init__(self, chunks: Iterable[Chunk]) -> None:
        super().__init__()
        self._chunks = {dcp.metadata.MetadataIndex(chunk.key, chunk.offsets): chunk for chunk in chunks}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, chunk in self._chunks.items():
            properties = dcp.metadata.TensorProperties(chunk.values.dtype)
            described = TensorWriteData(chunk.bounds, properties, torch.Size(chunk.whole_shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=described))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._chunks[write_item.index].values


class _Reader(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: Iterable[Chunk]) -> None:
        super().__init__()
        self._chunks: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self._chunks[chunk.key].append(chunk)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, chunks in self._chunks.items():
            stored = self.metadata.state_dict_metadata.get(key)
            if not isinstance(stored, dcp.TensorStorageMetadata):
                raise ValueError(f"it has no tensor {key}")
            if stored.size != chunks[0].whole_shape:
                raise ValueError(f"its {key} has the shape {tuple(stored.size)}, and not {chunks[0].whole_shape}")
            reads = create_read_items_for_chunk_list(key, stored, [chunk.bounds for chunk in chunks])
            if sum(read.lengths.numel() for read in reads) != sum(chunk.values.numel() for chunk in chunks):
                raise ValueError(f"it lacks a part of {key}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._chunks[index.fqn][index.index].values
