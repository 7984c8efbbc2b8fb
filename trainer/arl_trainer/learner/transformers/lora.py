"""LoRA through peft. Each function's `whole` fetches a parameter by its name in the adapted model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from arl_trainer.config.sections import LearnerConfig, NetworkConfig
from arl_trainer.models.adapter import Adapter


def add_adapters(model: Any, config: NetworkConfig) -> None:
    """Freeze the model, and add a trainable adapter to each linear layer but the head."""
    from peft import LoraConfig, inject_adapter_in_model

    settings = LoraConfig(r=config.learner.lora_rank, lora_alpha=config.learner.lora_alpha, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)  # the same start on every rank
        inject_adapter_in_model(settings, model)


def base_weights(model: Any, whole: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The weights without the adapters, under their own names."""
    for name, _ in model.named_parameters():
        if ".lora_" not in name:
            yield name.replace(".base_layer.", "."), whole(name)


def merged_weights(model: Any, whole: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The weights with their adapters added in. An adapted one comes out in float32, where the sum loses nothing."""
    adapted = {f"{name}.weight": name for name in _adapted_layers(model)}
    for name, tensor in base_weights(model, whole):
        if name in adapted:
            layer = model.get_submodule(adapted[name])
            down, up = _matrices(adapted[name], whole)
            change = layer.scaling["default"] * up.float() @ down.float()
            if layer.fan_in_fan_out:  # its weight is stored transposed
                change = change.T
            tensor = tensor.float() + change
        yield name, tensor


def adapter_of(model: Any, whole: Callable[[str], Tensor], settings: LearnerConfig) -> Adapter:
    """The adapters alone, for an engine that applies them itself."""
    layers = {name: _matrices(name, whole) for name in _adapted_layers(model)}
    return Adapter(layers=layers, rank=settings.lora_rank, alpha=settings.lora_alpha)


def _adapted_layers(model: Any) -> list[str]:
    return [name.removesuffix(".lora_A") for name, _ in model.named_modules() if name.endswith(".lora_A")]


def _matrices(layer: str, whole: Callable[[str], Tensor]) -> tuple[Tensor, Tensor]:
    return whole(f"{layer}.lora_A.default.weight"), whole(f"{layer}.lora_B.default.weight")
