"""Loads a Transformers model for training, and runs a pack through it up to the hidden states."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from arl_kernels.adapters._transformers import head_options
from arl_trainer.config.sections import NetworkConfig
from arl_trainer.core.errors import UsageError
from arl_trainer.learner.head import OutputLayer
from arl_trainer.learner.network import HeadFunction
from arl_trainer.learner.packing import MicroBatch
from arl_trainer.learner.transformers import lora
from arl_trainer.learner.transformers.attention import TREE, as_sequences, as_tree, flash_attention
from arl_trainer.learner.transformers.lean import make_lean
from arl_trainer.models.architecture import own_attention, tree_obstacle


class PackedModel(torch.nn.Module):
    """The head runs inside `forward`, since FSDP2 keeps the output weight whole only there."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        architecture = AutoConfig.from_pretrained(config.model.name)
        obstacle = tree_obstacle(architecture, config.max_context)
        self.note = obstacle and (
            f"{config.model.name} {obstacle}, so it runs one sequence at a time, and a group shares no prefix."
        )
        self.takes_trees = config.learner.attention == "torch" and not obstacle
        # Under FSDP2 each run of the layers is a collective, so there a pack must be one run.
        self.pack_tokens = 1 if obstacle and config.learner.fsdp else config.learner.pack_tokens
        self._settings, self._recomputes = config.learner, False
        self.dtype = getattr(torch, config.model.dtype)
        self.attention: str = TREE if self.takes_trees else own_attention(architecture)
        self.lm, report = AutoModelForCausalLM.from_pretrained(
            config.model.name,
            dtype=self.dtype if self.dtype == torch.float32 else "auto",  # as stored, the weights stay memory-mapped
            attn_implementation=self.attention,
            output_loading_info=True,
            use_kernels=False,  # or it may swap in kernels from the hub, chosen for inference
        )
        if report["missing_keys"]:  # Transformers fills them at random, and differently on each rank
            raise UsageError(f"The weights of {config.model.name} lack {min(report['missing_keys'])}.")
        if config.learner.attention != "torch":
            self.attention = flash_attention()
            self.lm.set_attn_implementation(self.attention)
        if config.learner.liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.lm, fused_linear_cross_entropy=False)
        if config.learner.lora_rank:
            lora.add_adapters(self.lm, config)
        if not config.learner.liger:
            make_lean(self.lm)
        for layer in self.layers():  # Transformers' own switch for recomputation acts only in training mode
            layer.forward = partial(self._run_layer, layer.forward)
        self.eval()  # dropout would enter the ratio

    def layers(self) -> list[torch.nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def forward(self, batch: MicroBatch, head: HeadFunction) -> Tensor:
        # One chat cannot be split, so beyond the budget it keeps only each layer's input.
        self._recomputes = self._settings.recompute or len(batch.tokens) > self._settings.pack_tokens
        if self.note:
            sequences = batch.tokens.split(batch.sequence_bounds(len(batch.tokens)).diff().tolist())
            hidden = torch.cat([self._hidden(tokens) for tokens in sequences])
        else:
            visibility = as_tree(batch, self.dtype) if self.takes_trees else as_sequences(batch)
            hidden = self._hidden(batch.tokens, position_ids=batch.positions[None], **visibility)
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
