"""The modules that stand in for Megatron's own: layers in plain torch, and Liger's SwiGLU."""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Norm(torch.nn.RMSNorm):
    """An RMSNorm that works under sequence parallelism, which Megatron's own torch norm refuses."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # With this flag, Megatron sums the weight's gradient over the tensor-parallel ranks.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(torch.nn.Module):
    """Causal attention within each sequence of a pack, on [tokens, heads, dim]. Megatron's own takes no packs."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any, **__: Any) -> Tensor:
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()

        def sequences(states: Tensor) -> tuple[Tensor, ...]:
            """Each as [1, heads, length, dim]."""
            return states.transpose(0, 1)[None].split(lengths, dim=2)

        results = []
        for q, k, v in zip(sequences(query), sequences(key), sequences(value), strict=True):
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            results.append(out[0].transpose(0, 1))
        return torch.cat(results)


def liger_swiglu(gate_and_up: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stands in for Megatron's fused SwiGLU. Liger's own patch replaces a function that newer releases never call."""
    from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

    rows: Tensor = LigerFusedGateUpSiLUMulFunction.apply(gate_and_up.flatten(0, -2), False)
    return rows.view(*gate_and_up.shape[:-1], -1)


def torch_layers(transformer: Any) -> Any:
    """The spec of this pipeline stage's layers, without Transformer Engine."""
    layer = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=transformer.qk_layernorm)
    layer.submodules.input_layernorm = Norm
    layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if transformer.qk_layernorm:
        attention.q_layernorm = Norm
        attention.k_layernorm = Norm
    layers_per_stage = transformer.num_layers // transformer.pipeline_model_parallel_size
    return TransformerBlockSubmodules([layer] * layers_per_stage, layer_norm=Norm)
