"""A LoRA adapter on its way from the learner to an engine."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from safetensors.torch import save_file
from torch import Tensor

from arl_trainer.core.errors import UsageError
from arl_trainer.models.weight_files import host_copy


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Adapter:
    """What weight sync sends under LoRA, in place of the merged weights."""

    layers: dict[str, tuple[Tensor, Tensor]]  # by the linear layer's name: A [rank, in] and B [out, rank]
    rank: int
    alpha: int

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def save(self, folder: Path) -> None:
        """Write the adapter in PEFT's format, which vLLM loads."""
        tensors = {}
        for name, (down, up) in self.layers.items():
            tensors[f"base_model.model.{name}.lora_A.weight"] = host_copy(down)
            tensors[f"base_model.model.{name}.lora_B.weight"] = host_copy(up)
        targets = sorted({name.split(".")[-1] for name in self.layers})
        settings = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha, "target_modules": targets}
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(settings))


def vllm_lora_rank(rank: int) -> int:
    """The smallest of vLLM's sizes that holds an adapter of this rank."""
    from vllm.config.lora import MaxLoRARanks

    offered = get_args(MaxLoRARanks)
    if rank > max(offered):
        raise UsageError(f"learner.lora_rank is {rank}, but vLLM takes at most {max(offered)}. Lower it.")
    return int(min(size for size in offered if size >= rank))
