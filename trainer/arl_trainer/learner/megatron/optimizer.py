"""Megatron's distributed optimizer, which keeps float32 master weights sharded over the data-parallel ranks."""

import math
from itertools import count
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from arl_trainer.config.sections import NetworkConfig
from arl_trainer.learner.loss_scale import unscale_and_clip_factor
from arl_trainer.learner.megatron.shifted_state import MOMENTS, Slot


class Optimizer:
    """Wraps Megatron's Adam with our clipping and loss scale, and with fixes to how it saves and loads."""

    def __init__(self, config: NetworkConfig, model: Any) -> None:
        _keep_bucket_padding(model)
        self._buffers = model.buffers
        self._max_grad_norm = config.learner.max_grad_norm
        # Megatron is not told of float16, and does not clip: `step` unscales and clips in one pass.
        settings = OptimizerConfig(
            lr=config.learner.lr,
            weight_decay=config.learner.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self.megatron = get_megatron_optimizer(settings, [model])
        for group in self.megatron.param_groups:  # Megatron leaves this to its scheduler, which we do not use
            group["weight_decay"] = config.learner.weight_decay * group["wd_mult"]
        (self._sharded,) = self.megatron.chained_optimizers
        self._adam = self._sharded.optimizer
        # Without Transformer Engine or Apex, Megatron uses torch's AdamW, and mishandles its state in three ways.
        self._is_torch = isinstance(self._adam, torch.optim.AdamW)
        if self._is_torch:
            self._allocate_state()
            self._keep_steps_on_load()
        else:
            self._sharded.init_state_fn(self._adam, settings)

    def tensors(self) -> list[Tensor]:
        """The moments, and the master weights unless they are the model's own."""
        tensors: list[Tensor] = []
        for state in self._adam.state.values():
            tensors.extend(state[name] for name in MOMENTS)
        for masters in self._sharded.shard_fp32_from_float16_groups:
            tensors.extend(masters)
        return tensors

    def step(self, lr: float, loss_scale: float) -> float:
        """Return the gradient's norm, and step only if it is finite. Megatron's own step would go on with NaN."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm()) / loss_scale
        if not math.isfinite(norm):
            return norm
        factor = unscale_and_clip_factor(norm, self._max_grad_norm, loss_scale)
        grads = [master.grad for master in self._sharded.get_parameters() if master.grad is not None]
        if grads and factor != 1:
            torch._foreach_mul_(grads, factor)
        for group in self.megatron.param_groups:
            group["lr"] = lr
        self.megatron.step_with_ready_grads()
        return norm

    def reset(self) -> None:
        """Forget the moments and the step count."""
        for state in self._adam.state.values():
            for name in ("step", *MOMENTS):
                if name in state:
                    state[name].zero_()
        for group in self._adam.param_groups:
            if "step" in group:  # where the fused optimizers count
                group["step"] = 0

    def buckets(self, state: dict[str, Any]) -> list[list[Slot]]:
        """Pair each parameter with its part of a loaded state, which lists them in the buffers' order."""
        buckets: dict[tuple[int, int], list[Slot]] = {}
        parameter_numbers = count()
        for buffer_number, buffer in enumerate(self._buffers):
            for weight, (start, _, bucket_number) in buffer.param_index_map.items():
                offset = start - buffer.buckets[bucket_number].offset
                parameter_state = state["param_state"][next(parameter_numbers)]
                slot = Slot(weight, offset, parameter_state)
                buckets.setdefault((buffer_number, bucket_number), []).append(slot)
        return list(buckets.values())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.megatron.load_state_dict(state)
        if self._is_torch:  # the loader gives all parameters one step tensor, which each would then increment
            for parameter_state in self._adam.state.values():
                parameter_state["step"] = parameter_state["step"].clone()

    def _allocate_state(self) -> None:
        """An optimizer that has never stepped cannot describe a checkpoint."""
        for group in self._adam.param_groups:
            for master in group["params"]:
                moments = {name: torch.zeros_like(master) for name in MOMENTS}
                self._adam.state[master] = {"step": torch.zeros(())} | moments

    def _keep_steps_on_load(self) -> None:
        """The loader drops each parameter's step, and then asks for it."""
        read = self._sharded._get_main_param_and_optimizer_states
        write = self._sharded._set_main_param_and_optimizer_states

        def write_over_current(parameter: Tensor, loaded: dict[str, Tensor]) -> None:
            write(parameter, read(parameter) | loaded)

        self._sharded._set_main_param_and_optimizer_states = write_over_current


def _keep_bucket_padding(model: Any) -> None:
    """To save, Megatron-Core 0.16 joins the buckets without their padding, but finds parameters as if it were there."""
    for buffer in model.buffers:
        buffer.numel_unpadded = buffer.numel
        for bucket in buffer.buckets:
            bucket.numel_unpadded = bucket.grad_data.numel()
