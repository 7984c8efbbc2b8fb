"""Keeps the pickles in a checkpoint from running code. The libraries that read them would run whatever they name."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_DCP = "torch.distributed.checkpoint"
# All that torch's and Megatron's indexes of tensors are made of.
_ALLOWED = {
    f"{_DCP}.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
    },
    f"{_DCP}.planner": {"SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"},
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "collections": {"OrderedDict"},
}
_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_OPT_OUT = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is code and not data")
        return super().find_class(module, name)


def fault_in_indexes(checkpoint: Path) -> str | None:
    """What is wrong with the pickled indexes, or None. Call it before any library reads the checkpoint."""
    for index in sorted([*checkpoint.glob(".metadata"), *checkpoint.glob("*/.metadata")]):  # links included
        try:
            with index.open("rb") as file:
                _DataOnly(file).load()
        except Exception as error:  # a damaged pickle can raise anything
            return f"{index.relative_to(checkpoint)} cannot be read: {error}"
    return None


@contextmanager
def data_only() -> Iterator[None]:
    """Have torch.load read only tensors and plain values, whatever its caller asks for."""
    before = {name: os.environ.pop(name, None) for name in (_FORCE, _OPT_OUT)}
    os.environ[_FORCE] = "1"
    try:
        yield
    finally:
        del os.environ[_FORCE]
        os.environ.update({name: value for name, value in before.items() if value is not None})
