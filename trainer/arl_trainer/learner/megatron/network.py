"""Runs packed micro-batches through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.nn.functional import pad

from arl_kernels.sizes import round_up
from arl_trainer.config.sections import NetworkConfig
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.snapshot import Snapshot
from arl_trainer.learner.head import OutputLayer
from arl_trainer.learner.megatron import support, transformer_engine
from arl_trainer.learner.megatron.model import build_model
from arl_trainer.learner.megatron.optimizer import Optimizer
from arl_trainer.learner.megatron.stored_state import StoredState
from arl_trainer.learner.megatron.weights import WeightMap
from arl_trainer.learner.network import HeadFunction, Network
from arl_trainer.learner.packing import Layout, MicroBatch, Pack
from arl_trainer.models.pretrained import Pretrained


class MegatronNetwork(Network):
    """A policy or a critic on Megatron-Core. The policy is built first, since it makes the process groups."""

    def __init__(self, config: NetworkConfig, pretrained: Pretrained, ranks: Ranks, *, critic: bool = False) -> None:
        if not critic:
            _initialize_megatron(config, ranks)
        self.device = ranks.device
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._vocab_size = pretrained.config.vocab_size
        self._kernels = config.learner.kernels
        self._uses_transformer_engine = config.learner.attention != "torch"
        self._pack_multiple = config.learner.tp
        if config.learner.fp8 != "none":
            self._pack_multiple *= support.FP8_PACK_MULTIPLE
        self.reports = self._tp.rank() == 0 and parallel_state.is_pipeline_last_stage()
        self.layout = Layout(
            pack_tokens=config.learner.pack_tokens,
            branches=False,
            replica=parallel_state.get_data_parallel_rank(),
            replicas=parallel_state.get_data_parallel_world_size(),
        )

        self._policy = build_model(config, pretrained, self.device, critic=critic)
        self.dtype = self._policy.config.params_dtype
        self.embedding = self._policy.embedding if self._policy.pre_process else None
        self._reference = None
        if not critic:  # a critic gets its weights from the policy or from a checkpoint
            self._map = WeightMap(self._policy, pretrained)
            self._map.load()  # before the optimizer copies its master weights
            if config.needs_reference:
                self._reference = build_model(config, pretrained, self.device).requires_grad_(False)
        settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._wrapped = DistributedDataParallel(self._policy.config, settings, self._policy)
        self._optimizer = Optimizer(config, self._wrapped)
        self._stored = StoredState(self._policy, self._reference, self._optimizer, ranks)

    def infer(self, packs: Sequence[Pack], head: HeadFunction, *, reference: bool) -> None:
        model = self._reference if reference else self._policy
        self._schedule(model, model, packs, head, forward_only=True)

    def train(self, packs: Sequence[Pack], head: HeadFunction, lr: float, loss_scale: float) -> float:
        self._wrapped.zero_grad_buffer()
        self._optimizer.megatron.zero_grad()
        self._schedule(self._wrapped, self._policy, packs, head, forward_only=False)
        return self._optimizer.step(lr, loss_scale)

    @torch.no_grad()
    def begin_rl(self) -> None:
        if self._reference is not None:
            for frozen, current in zip(self._reference.parameters(), self._policy.parameters(), strict=True):
                frozen.copy_(current)
        self._optimizer.reset()

    @torch.no_grad()
    def copy_trunk(self, other: Self) -> None:
        theirs = dict(other._policy.named_parameters())
        for name, parameter in self._policy.named_parameters():
            if name != "output_layer.weight":
                parameter.copy_(theirs[name])
        self._optimizer.megatron.reload_model_params()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._map.export()

    def idle(self) -> tuple[list[Tensor], list[Tensor]]:
        kept = self._optimizer.tensors()
        if self._reference is not None:
            kept.extend(self._reference.parameters())
        scratch = [buffer.grad_data for buffer in self._wrapped.buffers]
        return kept, scratch

    def kernels(self) -> dict[str, str]:
        if self._uses_transformer_engine:
            return transformer_engine.kernels(self._policy)
        return {"attention": "torch", "fp8": "off"}

    def save(self, folder: Path, snapshot: Snapshot) -> None:
        self._stored.save(folder, snapshot)

    def load(self, folder: Path) -> None:
        self._stored.load(folder)

    def _schedule(
        self, module: Any, model: Any, packs: Sequence[Pack], head: HeadFunction, *, forward_only: bool
    ) -> None:
        """Run the micro-batches through the pipeline. `module` is `model` itself, or its wrapper for training."""

        def forward_step(remaining: Iterator[Pack], module: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(remaining).build(self.device)
            tokens, packing = _as_sequences(batch, self._pack_multiple)
            hidden = module(tokens, None, None, packed_seq_params=packing)
            return hidden, partial(self._loss, model, batch, head)

        forward_backward = get_forward_backward_func()
        forward_backward(
            forward_step_func=forward_step,
            data_iterator=iter(packs),
            model=[module],
            num_microbatches=len(packs),
            seq_length=1,  # unused: the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def _loss(
        self, model: Any, batch: MicroBatch, head: HeadFunction, hidden: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Megatron calls this on the last stage's output. It wants the loss, a token count and metrics."""
        if self._tp.size() > 1:  # the kernel sums the hidden gradient over the group, so the gather must not
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        layer = OutputLayer(
            weight=model.output_weight, vocab_size=self._vocab_size, group=self._tp, backend=self._kernels
        )
        loss = head(batch, hidden[:, 0], layer)
        num_tokens = hidden.new_ones((), dtype=torch.int32)  # the loss already carries its denominator
        return loss, num_tokens, {}


def _initialize_megatron(config: NetworkConfig, ranks: Ranks) -> None:
    parallel_state.destroy_model_parallel()  # left by an earlier run in this process
    transformer_engine.claim_variables()
    minutes = int(ranks.timeout.total_seconds() // 60)
    parallel_state.initialize_model_parallel(config.learner.tp, config.learner.pp, distributed_timeout_minutes=minutes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _as_sequences(batch: MicroBatch, multiple: int) -> tuple[Tensor, Any]:
    """Return one row [1, T] and its sequences' bounds, padded for sequence parallelism and FP8."""
    padded_length = round_up(len(batch.tokens), multiple)
    tokens = pad(batch.tokens, (0, padded_length - len(batch.tokens)))
    bounds = batch.sequence_bounds(padded_length)
    longest = int(bounds.diff().max())
    packing = PackedSeqParams(
        "thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=longest, max_seqlen_kv=longest
    )
    return tokens[None], packing
