"""The modules that stand in for Megatron's own: layers in plain torch, and Liger's SwiGLU."""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Norm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism. The flag has this weight's gradient summed over TP."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(torch.nn.Module):
    """Causal attention within each sequence of a pack, on [tokens, heads, dim]. Megatron's own takes no packs."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any, **__: Any) -> Tensor:
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        sequences = zip(
            *(states.transpose(0, 1)[None].split(lengths, 2) for states in (query, key, value)), strict=True
        )
        results = [scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in sequences]
        return torch.cat([result[0].transpose(0, 1) for result in results])


def liger_swiglu(gate_and_up: Tensor, *_: Any, **__: Any) -> Tensor:
    """Liger's own patch replaces a function that newer Megatron-Core passes over."""
    from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

    rows: Tensor = LigerFusedGateUpSiLUMulFunction.apply(gate_and_up.flatten(0, -2), False)
    return rows.view(*gate_and_up.shape[:-1], -1)


def torch_layers(transformer: Any) -> Any:
    layer = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=transformer.qk_layernorm)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if transformer.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    count = transformer.num_layers // transformer.pipeline_model_parallel_size
    return TransformerBlockSubmodules([layer] * count, layer_norm=Norm)
