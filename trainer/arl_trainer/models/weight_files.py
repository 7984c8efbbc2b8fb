"""Writes a model's tensors as safetensors files, as they arrive."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2 << 30  # the most that the host holds at once, beside the largest tensor


def host_copy(tensor: Tensor) -> Tensor:
    """A copy that safetensors will save. It refuses a view into a larger buffer."""
    return tensor.to("cpu", copy=True).contiguous()


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write one file, or several and their index, named as Transformers names them."""
    shards: list[list[str]] = []  # the tensors' names in each file so far
    held: dict[str, Tensor] = {}
    total_bytes = 0

    def write_shard() -> None:
        # A file's final name holds the number of files, which is not known yet.
        save_file(held, folder / f"{len(shards)}.partial", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in weights:
        held_bytes = sum(earlier.nbytes for earlier in held.values())
        if held and held_bytes + tensor.nbytes > SHARD_BYTES:
            write_shard()
        held[name] = host_copy(tensor)
        total_bytes += tensor.nbytes
    write_shard()

    files = _file_names(len(shards))
    if len(files) > 1:
        weight_map: dict[str, str] = {}
        for file, names in zip(files, shards, strict=True):
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    for number, file in enumerate(files):
        (folder / f"{number}.partial").rename(folder / file)


def _file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
