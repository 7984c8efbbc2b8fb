"""Writes a model's tensors as safetensors files, as they arrive."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from arl_trainer.core.ranks import Ranks
from arl_trainer.core.snapshot import Snapshot, naming_the_cause

SHARD_BYTES = 2 << 30  # the most that one file holds, unless a single tensor is larger


def host_copy(tensor: Tensor) -> Tensor:
    """A copy that safetensors will save. It refuses a view into a larger buffer."""
    return tensor.to("cpu", copy=True).contiguous()


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path, snapshot: Snapshot) -> None:
    """Write one file, or several and their index, named as Transformers names them.

    Each of the snapshot's ranks passes all the weights, and they take the files in turn.
    """
    shards: list[dict[str, int]] = [{}]  # the bytes of each tensor, in each file so far
    held: dict[str, Tensor] = {}

    def end_shard() -> None:
        if held:
            # A file's final name holds the number of files, which is not known yet.
            path = folder / f"{len(shards) - 1}.partial"
            write = partial(save_file, dict(held), path, metadata={"format": "pt"})
            snapshot.add_file(write, sum(shards[-1].values()))
            held.clear()

    for name, tensor in weights:
        if shards[-1] and sum(shards[-1].values()) + tensor.nbytes > SHARD_BYTES:
            end_shard()
            shards.append({})
        shards[-1][name] = tensor.nbytes
        if (len(shards) - 1) % snapshot.size == snapshot.rank:
            held[name] = host_copy(tensor)
    end_shard()

    def name_files(ranks: Ranks) -> None:
        ranks.agreed(partial(_name_files, shards, folder))

    snapshot.add_index(name_files)


@naming_the_cause()
def _name_files(shards: list[dict[str, int]], folder: Path) -> None:
    files = _file_names(len(shards))
    if len(files) > 1:
        weight_map: dict[str, str] = {}
        for file, shard in zip(files, shards, strict=True):
            weight_map |= dict.fromkeys(shard, file)
        total_bytes = sum(sum(shard.values()) for shard in shards)
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    for number, file in enumerate(files):
        (folder / f"{number}.partial").rename(folder / file)


def _file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
