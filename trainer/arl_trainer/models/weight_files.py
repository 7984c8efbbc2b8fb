"""Writes a model's tensors as safetensors files, as they arrive."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2 << 30  # the most that the host holds at once, beside the largest tensor


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.partial", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and sum(one.nbytes for one in held.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        held[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses a view into a larger buffer
        total += tensor.nbytes
    flush()
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    if len(shards) == 1:
        files = ["model.safetensors"]
    else:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    for number, file in enumerate(files):
        (folder / f"{number}.partial").rename(folder / file)
