"""The fake card's memory. Small allocations live on the host and hold real values, and large ones hold none."""

import weakref

import torch

CUDA = torch.device("cuda", 0)
REAL_BYTES = 1 << 20  # enough for a pack's ids and bounds
FAKE_ADDRESSES = 1 << 60


class Memory:
    def __init__(self, capacity):
        self.capacity = capacity
        self.used = 0
        self.peak = 0
        self._sizes = {}  # by address
        self._hosts = {}
        self._next_address = FAKE_ADDRESSES

    def empty(self, shape, strides, dtype):
        span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = span * dtype.itemsize
        if size <= REAL_BYTES:
            host = torch.zeros(max(size, 1), dtype=torch.uint8).untyped_storage()
            address = host.data_ptr()
            self._hosts[address] = host
        else:
            address = self._next_address
            self._next_address += size + -size % 512
        self.resize(address, size)
        storage = torch._C._construct_storage_from_data_pointer(address, CUDA, size)
        weakref.finalize(storage, self._free, address).atexit = False
        layout = {"size": shape, "stride": strides, "dtype": dtype, "storage_offset": 0}
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)

    def resize(self, address, size):
        self.used += size - self._sizes.get(address, 0)
        self._sizes[address] = size
        self.peak = max(self.peak, self.used)
        if self.used > self.capacity:
            raise torch.OutOfMemoryError(f"{self.used / 2**30:.1f} GiB are in use, past the card's memory.")

    def check_resident(self, tensor):
        if tensor.numel() and self._sizes.get(tensor.untyped_storage().data_ptr()) == 0:
            raise RuntimeError("A tensor is used while it is offloaded.")

    def values_of(self, tensor):
        """A CPU tensor on the same bytes, or None if it holds no values."""
        host = self._hosts.get(tensor.untyped_storage().data_ptr())
        if host is None:
            return None
        return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _free(self, address):
        self.used -= self._sizes.pop(address)
        self._hosts.pop(address, None)
