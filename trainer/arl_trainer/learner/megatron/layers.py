"""The specs of Megatron's layers, and the modules that stand in for its own."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import layers as megatron_layers
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from arl_kernels.backends.plain import multiply_into
from arl_trainer.learner.megatron.attention import TreeAttention


class Norm(torch.nn.RMSNorm):
    """An RMSNorm that works under sequence parallelism, which Megatron's own torch norm refuses."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # With this flag, Megatron sums the weight's gradient over the tensor-parallel ranks.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


def liger_swiglu(gate_and_up: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stands in for Megatron's fused SwiGLU. Liger's own patch replaces a function that newer releases never call."""
    from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

    rows: Tensor = LigerFusedGateUpSiLUMulFunction.apply(gate_and_up.flatten(0, -2), False)
    return rows.view(*gate_and_up.shape[:-1], -1)


def fuse_gradient_accumulation_without_apex() -> None:
    """Megatron refuses `gradient_accumulation_fusion` without Apex's kernel, which is a product that torch has too."""
    megatron_layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    megatron_layers._grad_accum_fusion_available = True


def _add_weight_gradient(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    multiply_into(main_grad, grad_output.T, inputs, add=True)


def torch_layers(transformer: Any) -> Any:
    """The spec of this pipeline stage's layers, without Transformer Engine."""
    layer = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=transformer.qk_layernorm)
    layer.submodules.input_layernorm = Norm
    layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = TreeAttention
    if transformer.qk_layernorm:
        attention.q_layernorm = Norm
        attention.k_layernorm = Norm
    layers_per_stage = transformer.num_layers // transformer.pipeline_model_parallel_size
    return TransformerBlockSubmodules([layer] * layers_per_stage, layer_norm=Norm)


def transformer_engine_layers(transformer: Any) -> Any:
    """The spec of a layer with Transformer Engine's norms and linear layers, whose own attention takes no tree."""
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=transformer.qk_layernorm)
    layer.submodules.self_attention.submodules.core_attention = TreeAttention
    return layer
