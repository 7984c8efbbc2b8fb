"""Where the parameters, their float32 masters and their gradients live: whole on each rank, or sharded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arl_trainer.learner.offload import local
from arl_trainer.learner.packing import Pack
from arl_trainer.learner.transformers.model import PackedModel

NORM_PIECE = 1 << 20  # the entries of one float32 partial sum


class Parameters(ABC):
    """What differs between plain data parallelism and FSDP2."""

    masters: dict[str, Tensor]  # of the trainable parameters; the optimizer steps on these

    def __init__(self, model: PackedModel) -> None:
        self._named: dict[str, Any] = dict(model.lm.named_parameters())
        self.trainable: dict[str, Any] = {name: tensor for name, tensor in self._named.items() if tensor.requires_grad}

    @abstractmethod
    def whole(self, name: str) -> Tensor:
        """A parameter as the model computes with it."""

    @abstractmethod
    def exchange(self, others: dict[str, Tensor]) -> None:
        """Swap the trainable parameters' values with these."""

    @abstractmethod
    def passes(self, packs: Sequence[Pack]) -> Sequence[Pack]:
        """What this rank must run, given its own micro-batches."""

    @abstractmethod
    def zero_gradient(self) -> None: ...

    @abstractmethod
    def reduce_gradient(self) -> float:
        """Complete the masters' gradients, and return their norm."""

    @abstractmethod
    def refresh(self) -> None:
        """Make the model follow its masters."""

    @abstractmethod
    def idle(self) -> tuple[list[Tensor], list[Tensor]]:
        """What may be offloaded during a rollout: tensors whose values matter, and scratch space."""


class Replicated(Parameters):
    """Gradients add up in one float32 buffer, which is reduced once, however many micro-batches a rank has."""

    def __init__(self, model: PackedModel, device: torch.device) -> None:
        super().__init__(model)
        self.masters = {
            name: tensor.data.to(device, torch.float32, copy=True) for name, tensor in self.trainable.items()
        }
        for name, parameter in self._named.items():  # only parameters are cast, so RoPE's buffers keep their precision
            source = self.masters.get(name, parameter.data)
            parameter.data = source.to(device, model.dtype)
        model.to(device)
        sizes = [master.numel() for master in self.masters.values()]
        self._gradient = torch.zeros(sum(sizes), device=device)
        for (name, master), grad in zip(self.masters.items(), self._gradient.split(sizes), strict=True):
            master.grad = grad.view_as(master)
            self.trainable[name].main_grad = master.grad  # the loss and the lean layers add straight to it
            self.trainable[name].register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))
        # In float32 a parameter shares its master's memory. In any other dtype it is a rounded copy.
        self._cast = [] if model.dtype == torch.float32 else list(self.masters)

    def whole(self, name: str) -> Tensor:
        return self._named[name].detach()

    def exchange(self, others: dict[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            parameter.data, others[name] = others[name], parameter.data

    def passes(self, packs: Sequence[Pack]) -> Sequence[Pack]:
        return packs

    def zero_gradient(self) -> None:
        self._gradient.zero_()

    def reduce_gradient(self) -> float:
        if dist.get_world_size() > 1:
            dist.all_reduce(self._gradient)
        return _sum_of_squares([self._gradient]).sqrt().item()

    def refresh(self) -> None:
        for name in self._cast:
            self.trainable[name].data.copy_(self.masters[name])

    def idle(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self.masters[name] for name in self._cast], [self._gradient]


class Sharded(Parameters):
    """FSDP2. Its float32 shards are the masters, and a layer is whole, in the compute dtype, only while it runs."""

    def __init__(self, model: PackedModel, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import DTensor

        self._model: Any = model
        self._device = device
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*model.layers(), model):  # one layer at a time leaves the memory map
            for parameter in module.parameters():
                if isinstance(parameter, DTensor):  # already sharded, with its layer
                    continue
                dtype = torch.float32 if parameter.requires_grad else model.dtype
                parameter.data = parameter.data.to(device, dtype)
            unit = fully_shard(module, mesh=mesh, mp_policy=precision)
            unit.set_gradient_divide_factor(1.0)  # the ranks' losses add
            unit.set_force_sum_reduction_for_comms(True)
        super().__init__(model)
        self.masters = self.trainable

    def whole(self, name: str) -> Tensor:
        return self._named[name].detach().to(self._model.dtype).full_tensor()

    def exchange(self, others: dict[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            mine = local(parameter)
            other = local(others[name])
            held = mine.clone()
            mine.copy_(other)
            other.copy_(held)
        self.refresh()

    def passes(self, packs: Sequence[Pack]) -> Sequence[Pack]:
        """Each pass gathers every layer, so all ranks must run as many."""
        most = torch.tensor(len(packs), device=self._device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        fillers = [Pack.empty()] * (int(most) - len(packs))
        return [*packs, *fillers]

    def zero_gradient(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def reduce_gradient(self) -> float:
        grads = [local(master.grad) for master in self.masters.values() if master.grad is not None]
        total = _sum_of_squares(grads)
        dist.all_reduce(total)
        return total.sqrt().item()

    def refresh(self) -> None:
        self._model.reshard()  # the root's parameters stay whole after a pass without a backward

    def idle(self) -> tuple[list[Tensor], list[Tensor]]:
        self.zero_gradient()
        return [], []


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Add a micro-batch's gradient to its float32 total, and free it."""
    if parameter.grad is not None:  # a lean layer has added its own
        total += parameter.grad
        parameter.grad = None


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """It sums in pieces, since one float32 sum over a whole model would lose digits."""
    partial_sums = []
    for tensor in tensors:
        for piece in tensor.flatten().split(NORM_PIECE):
            partial_sums.append(piece.dot(piece))
    return torch.stack(partial_sums).double().sum()
