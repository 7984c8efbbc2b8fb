"""Saves and loads a Transformers network's master weights, optimizer and reference, whole or sharded by FSDP2."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from arl_trainer.core.formats import REFERENCE_FOLDER
from arl_trainer.core.snapshot import Snapshot
from arl_trainer.learner.chunks import Chunk, load_chunks, save_chunks, share_of, whole_chunk
from arl_trainer.learner.offload import local

Tensors = Mapping[str, Tensor]


def save(masters: Tensors, optimizer: Optimizer, reference: Tensors, folder: Path, snapshot: Snapshot) -> None:
    _save(_trained(masters, optimizer), folder, snapshot)
    if reference and snapshot.needs_reference:
        _save(_frozen(reference), folder / REFERENCE_FOLDER, snapshot)


def load(masters: Tensors, optimizer: Optimizer, reference: Tensors, folder: Path) -> None:
    _load(_trained(masters, optimizer), folder)
    if reference:
        has_own_folder = (folder / REFERENCE_FOLDER).exists()  # formats 1 and 2 kept it with the rest
        _load(_frozen(reference), folder / REFERENCE_FOLDER if has_own_folder else folder)


def _trained(masters: Tensors, optimizer: Optimizer) -> Tensors:
    tensors = {f"policy.{name}": master for name, master in masters.items()}
    for name, master in masters.items():
        tensors |= {f"optimizer.{name}.{kind}": state for kind, state in optimizer.state[master].items()}
    return tensors


def _frozen(reference: Tensors) -> Tensors:
    return {f"reference.{name}": tensor for name, tensor in reference.items()}


def _save(tensors: Tensors, folder: Path, snapshot: Snapshot) -> None:
    own = share_of(_whole_chunks(tensors), snapshot.rank, snapshot.size)
    save_chunks([*_sharded_chunks(tensors), *own], folder, snapshot)


def _load(tensors: Tensors, folder: Path) -> None:
    load_chunks([*_sharded_chunks(tensors), *_whole_chunks(tensors)], folder)


def _whole_chunks(tensors: Tensors) -> list[Chunk]:
    """Of the tensors that are the same on every rank."""
    return [whole_chunk(key, tensor.detach()) for key, tensor in tensors.items() if not isinstance(tensor, DTensor)]


def _sharded_chunks(tensors: Tensors) -> list[Chunk]:
    chunks = []
    for key, tensor in tensors.items():
        if isinstance(tensor, DTensor) and local(tensor).numel():  # a rank may hold none of a short tensor's rows
            (bounds,) = tensor.__create_chunk_list__()
            offsets = tuple(bounds.offsets)
            chunks.append(Chunk(key=key, whole_shape=tuple(tensor.shape), offsets=offsets, values=local(tensor)))
    return chunks
