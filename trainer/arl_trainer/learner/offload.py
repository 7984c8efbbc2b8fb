"""Offloads the learner's tensors to host memory while a colocated engine needs the device."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

BLOCK_BYTES = 1 << 26  # torch rounds each pinned allocation up to a power of two, so tensors share blocks of one


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, or all of an ordinary tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Parked:
    """Tensors whose device memory is freed until `restore`.

    It empties their storage and later refills it, so that every view of them stays valid.
    """

    def __init__(self, kept: Iterable[Tensor], scratch: Iterable[Tensor]) -> None:
        """The values of `kept` are copied to the host. Those of `scratch` are lost."""
        self._copies: list[tuple[Tensor, Tensor]] = []  # a piece on the device, and its place on the host
        self._block_space = torch.empty(0, dtype=torch.uint8)  # what is left of the newest host block
        self._storages = []
        for whole in _bytes_of(kept):
            self._copy_out(whole)
            self._storages.append(whole)
        self._storages += _bytes_of(scratch)
        for whole in self._storages:
            whole.untyped_storage().resize_(0)

    def restore(self) -> None:
        for whole in self._storages:
            whole.untyped_storage().resize_(len(whole))
        for piece, host in self._copies:
            piece.copy_(host)

    def _copy_out(self, rest: Tensor) -> None:
        """Copy bytes into the host blocks, and start a new block whenever one is full."""
        while len(rest) > 0:
            if len(self._block_space) == 0:
                self._block_space = torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=rest.is_cuda)
            size = min(len(rest), len(self._block_space))
            piece = rest[:size]
            host = self._block_space[:size]
            host.copy_(piece)
            self._copies.append((piece, host))
            rest = rest[size:]
            self._block_space = self._block_space[size:]


def _bytes_of(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield each distinct storage of these tensors once, as a flat view of all its bytes."""
    shards = {shard.untyped_storage().data_ptr(): shard for shard in map(local, tensors)}
    for shard in shards.values():
        entries = shard.untyped_storage().nbytes() // shard.element_size()
        yield shard.as_strided((entries,), (1,), 0).view(torch.uint8)
