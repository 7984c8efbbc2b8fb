"""Loads a Transformers model for training, and runs a micro-batch through it up to the hidden states."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from arl_kernels import plan_tree
from arl_kernels.adapters._transformers import head_options
from arl_kernels.attention import backend_for
from arl_kernels.backends.cpu_layers import kernels_for
from arl_trainer.config.sections import NetworkConfig
from arl_trainer.core.errors import UsageError
from arl_trainer.learner.head import OutputLayer
from arl_trainer.learner.network import HeadFunction
from arl_trainer.learner.packing import MicroBatch
from arl_trainer.learner.transformers import lora
from arl_trainer.learner.transformers.attention import TREE
from arl_trainer.models.architecture import own_attention, tree_obstacle
from arl_trainer.models.lean import make_lean


class PackedModel(torch.nn.Module):
    """A causal language model that takes packed micro-batches.

    The head runs inside `forward`, since FSDP2 keeps the output weight whole only there.
    """

    def __init__(self, config: NetworkConfig, device: torch.device) -> None:
        super().__init__()
        settings = config.learner
        self._settings = settings
        self._device = device
        self._recomputes = False  # decided for each pass
        self.dtype = getattr(torch, config.model.dtype)
        self.pack_tokens = settings.pack_tokens
        self.note: str | None = None

        architecture = AutoConfig.from_pretrained(config.model.name)
        obstacle = tree_obstacle(architecture, config.max_context)
        self.takes_trees = obstacle is None
        if obstacle is not None:
            self.note = (
                f"{config.model.name} {obstacle}, so it runs one sequence at a time, and a group shares no prefix."
            )
            if settings.fsdp:  # each run of the layers is a collective, so a micro-batch must be one sequence
                self.pack_tokens = 1

        if self.takes_trees:
            self.attention = backend_for(device, settings.attention_backend)
        else:
            self.attention = own_attention(architecture)
        self.lm = _load(config.model.name, self.dtype, TREE if self.takes_trees else self.attention)
        if settings.liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.lm, fused_linear_cross_entropy=False)
        if settings.lora_rank:
            lora.add_adapters(self.lm, config)
        kernels = kernels_for(self.dtype)
        if kernels is not None and not settings.liger:
            make_lean(self.lm, kernels)
        for layer in self.layers():  # Transformers' own gradient checkpointing acts only in training mode
            layer.forward = partial(self._run_layer, layer.forward)
        self.eval()  # dropout would enter the importance ratio

    def layers(self) -> list[torch.nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def forward(self, batch: MicroBatch, head: HeadFunction) -> Tensor:
        # One chat cannot be split, so beyond the budget it keeps only each layer's input.
        self._recomputes = self._settings.recompute or len(batch.tokens) > self._settings.pack_tokens
        tokens = batch.tokens.to(self._device, non_blocking=True)
        if self.takes_trees:
            positions = batch.positions.to(self._device, non_blocking=True)
            tree = plan_tree(batch.ends, device=self._device)
            hidden = self._hidden(tokens, position_ids=positions[None], tree=tree, tree_backend=self.attention)
        else:
            hidden = torch.cat([self._hidden(sequence) for sequence in tokens.split(batch.sequence_lengths())])
        layer = self.lm.get_output_embeddings()
        options = head_options(self.lm.config)
        output = OutputLayer(weight=layer.weight, bias=layer.bias, backend=self._settings.kernels, **options)
        return head(batch, hidden, output)

    def _hidden(self, tokens: Tensor, **inputs: Any) -> Tensor:
        hidden: Tensor = self.lm.base_model(input_ids=tokens[None], use_cache=False, **inputs).last_hidden_state
        return hidden.squeeze(0)

    def _run_layer(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if self._recomputes:
            return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)
        return forward(*inputs, **options)


def _load(name: str, dtype: torch.dtype, attention: str) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        name,
        dtype=dtype if dtype == torch.float32 else "auto",  # as stored, the weights stay memory-mapped
        attn_implementation=attention,
        output_loading_info=True,
        use_kernels=False,  # or it may swap in kernels from the hub, chosen for inference
    )
    if report["missing_keys"]:  # Transformers fills them at random, and differently on each rank
        raise UsageError(f"The weights of {name} lack {min(report['missing_keys'])}.")
    return model
