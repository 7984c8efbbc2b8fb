"""Maps Hugging Face tensors to this rank's Megatron shards, and back, one tensor at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad

from arl_trainer.core.errors import UsageError
from arl_trainer.models.pretrained import Pretrained

EMBEDDING = "model.embed_tokens.weight"

Split = Literal["none", "vocab", "qkv", "gated", "columns"]

# A layer's modules: the Hugging Face modules that each holds, and how tensor parallelism splits it.
_LAYER: dict[str, tuple[tuple[str, ...], Split]] = {
    "input_layernorm": (("input_layernorm",), "none"),
    "self_attention.linear_qkv": (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "qkv"),
    "self_attention.q_layernorm": (("self_attn.q_norm",), "none"),
    "self_attention.k_layernorm": (("self_attn.k_norm",), "none"),
    "self_attention.linear_proj": (("self_attn.o_proj",), "columns"),
    "pre_mlp_layernorm": (("post_attention_layernorm",), "none"),
    "mlp.linear_fc1": (("mlp.gate_proj", "mlp.up_proj"), "gated"),
    "mlp.linear_fc2": (("mlp.down_proj",), "columns"),
}
# Transformer Engine folds each norm into the linear layer after it.
FOLDED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


class _Entry(NamedTuple):
    """One of this rank's parameters."""

    parameter: Tensor
    names: tuple[str, ...]  # the Hugging Face tensors that it holds a part of
    split: Split


class WeightMap:
    """Loads the pretrained weights into this rank's model, and exports its weights for weight sync and for saving."""

    def __init__(self, model: Any, pretrained: Pretrained) -> None:
        self._pretrained = pretrained
        self._shapes = pretrained.shapes()
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._pp = parallel_state.get_pipeline_model_parallel_group()
        self._entries = [_entry_for(model, name, parameter) for name, parameter in model.named_parameters()]
        self._exported = self._entries
        if not model.pre_process:  # the last stage's copy of a tied embedding is loaded, but the first stage exports it
            self._exported = [entry for entry in self._entries if entry.names != (EMBEDDING,)]
        exported_names = [name for entry in self._exported for name in entry.names]
        self._stage_names: list[Any] = [None] * self._pp.size()
        dist.all_gather_object(self._stage_names, exported_names, group=self._pp)

    @torch.no_grad()
    def load(self) -> None:
        with ExitStack() as stack:
            file_of: dict[str, Any] = {}
            for path in self._pretrained.weight_files():
                file = stack.enter_context(safe_open(path, "pt"))
                file_of |= dict.fromkeys(file.keys(), file)
            missing = self._shapes.keys() - file_of.keys()
            if missing:
                raise UsageError(f"The safetensors files of {self._pretrained.name} lack {min(missing)}.")
            for entry in self._entries:
                tensors = [file_of[name].get_tensor(name) for name in entry.names]
                entry.parameter.copy_(self._shard(entry, tensors))

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors under Hugging Face names. Every rank must take them all, since each is a collective."""
        like = self._entries[0].parameter
        for stage, names in enumerate(self._stage_names):
            own_tensors = self._own_tensors()
            for name in names:
                if stage == self._pp.rank():
                    tensor = next(own_tensors).contiguous()
                else:
                    tensor = like.new_empty(self._shapes[name])
                if self._pp.size() > 1:
                    dist.broadcast(tensor, group=self._pp, group_src=stage)
                yield name, tensor

    def _own_tensors(self) -> Iterator[Tensor]:
        """This stage's whole tensors, each gathered only when it is asked for."""
        for entry in self._exported:
            yield from self._whole(entry)

    def _shard(self, entry: _Entry, tensors: list[Tensor]) -> Tensor:
        """This rank's parameter, cut from the whole Hugging Face tensors."""

        def own_part(tensor: Tensor, dim: int = 0) -> Tensor:
            return tensor.chunk(self._tp.size(), dim)[self._tp.rank()]

        match entry.split:
            case "none":
                return tensors[0]
            case "vocab":
                padding_rows = len(entry.parameter) * self._tp.size() - len(tensors[0])
                return own_part(pad(tensors[0], (0, 0, 0, padding_rows)))
            case "qkv":  # for each key-value head: its query heads, then its key, then its value
                kv_heads = self._pretrained.config.num_key_value_heads
                by_head = [tensor.unflatten(0, (kv_heads, -1)) for tensor in tensors]
                return own_part(torch.cat(by_head, dim=1).flatten(0, 1))
            case "gated":  # this rank's gate rows, then its up rows
                gate, up = tensors
                return torch.cat([own_part(gate), own_part(up)])
            case "columns":
                return own_part(tensors[0], dim=1)

    def _whole(self, entry: _Entry) -> list[Tensor]:
        """The inverse of `_shard`: the whole Hugging Face tensors, from every tensor-parallel rank's parameter."""
        own = entry.parameter.detach()
        shards = [own]
        if entry.split != "none" and self._tp.size() > 1:
            shards = [torch.empty_like(own) for _ in range(self._tp.size())]
            dist.all_gather(shards, own, group=self._tp)
        row_counts = [self._shapes[name][0] for name in entry.names]
        match entry.split:
            case "none":
                return shards
            case "vocab":
                (vocab_size,) = row_counts
                return [torch.cat(shards)[:vocab_size]]
            case "qkv":
                kv_heads = self._pretrained.config.num_key_value_heads
                by_head = torch.cat(shards).unflatten(0, (kv_heads, -1))
                rows_per_head = [count // kv_heads for count in row_counts]
                return [part.flatten(0, 1) for part in by_head.split(rows_per_head, dim=1)]
            case "gated":
                gates, ups = zip(*(shard.chunk(2) for shard in shards), strict=True)
                return [torch.cat(gates), torch.cat(ups)]
            case "columns":
                return [torch.cat(shards, dim=1)]


def _entry_for(model: Any, name: str, parameter: Tensor) -> _Entry:
    if name == "decoder.final_layernorm.weight":
        return _Entry(parameter, ("model.norm.weight",), "none")
    if name == "embedding.word_embeddings.weight":
        return _Entry(parameter, (EMBEDDING,), "vocab")
    if name == "output_layer.weight":
        source = EMBEDDING if model.share_embeddings_and_output_weights else "lm_head.weight"
        return _Entry(parameter, (source,), "vocab")

    for folded, plain in FOLDED_NORMS.items():
        name = name.replace(folded, plain)
    _, _, index_in_stage, *module_path, kind = name.split(".")  # as in decoder.layers.0.mlp.linear_fc1.weight
    layer = model.decoder.layers[int(index_in_stage)].layer_number - 1
    sources, split = _LAYER[".".join(module_path)]
    names = tuple(f"model.layers.{layer}.{source}.{kind}" for source in sources)
    return _Entry(parameter, names, split)
