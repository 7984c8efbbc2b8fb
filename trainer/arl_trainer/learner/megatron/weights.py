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
    parameter: Tensor
    names: tuple[str, ...]
    split: Split


class WeightMap:
    def __init__(self, model: Any, pretrained: Pretrained) -> None:
        self._pretrained, self._shapes = pretrained, pretrained.shapes()
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._pp = parallel_state.get_pipeline_model_parallel_group()
        self._entries = [self._entry(model, name, parameter) for name, parameter in model.named_parameters()]
        # The last stage's copy of a tied embedding is loaded, but the first stage exports it.
        self._exported = [entry for entry in self._entries if entry.names != (EMBEDDING,) or model.pre_process]
        self._stage_names: list[Any] = [None] * self._pp.size()
        names = [name for entry in self._exported for name in entry.names]
        dist.all_gather_object(self._stage_names, names, group=self._pp)

    @torch.no_grad()
    def load(self) -> None:
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt")) for path in self._pretrained.weight_files()]
            holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118
            if missing := sorted(self._shapes.keys() - holders.keys()):
                raise UsageError(f"The safetensors files of {self._pretrained.name} lack {missing[0]}.")
            for entry in self._entries:
                entry.parameter.copy_(self._shard(entry, [holders[name].get_tensor(name) for name in entry.names]))

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """Every rank gets every tensor, and must take them all: each is a collective."""
        like = self._entries[0].parameter
        for stage, names in enumerate(self._stage_names):
            own = (tensor for entry in self._exported for tensor in self._whole(entry))
            for name in names:
                tensor = next(own).contiguous() if stage == self._pp.rank() else like.new_empty(self._shapes[name])
                if self._pp.size() > 1:
                    dist.broadcast(tensor, group=self._pp, group_src=stage)
                yield name, tensor

    def _entry(self, model: Any, name: str, parameter: Tensor) -> _Entry:
        if name == "decoder.final_layernorm.weight":
            return _Entry(parameter, ("model.norm.weight",), "none")
        if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
            own_head = name == "output_layer.weight" and not model.share_embeddings_and_output_weights
            return _Entry(parameter, ("lm_head.weight" if own_head else EMBEDDING,), "vocab")
        for folded, plain in FOLDED_NORMS.items():
            name = name.replace(folded, plain)
        _, _, local, *module, kind = name.split(".")
        layer = model.decoder.layers[int(local)].layer_number - 1  # names count from 0 on each stage
        sources, split = _LAYER[".".join(module)]
        return _Entry(parameter, tuple(f"model.layers.{layer}.{source}.{kind}" for source in sources), split)

    def _shard(self, entry: _Entry, tensors: list[Tensor]) -> Tensor:
        def mine(tensor: Tensor, dim: int = 0) -> Tensor:
            return tensor.chunk(self._tp.size(), dim)[self._tp.rank()]

        match entry.split:
            case "none":
                return tensors[0]
            case "vocab":
                return mine(pad(tensors[0], (0, 0, 0, len(entry.parameter) * self._tp.size() - len(tensors[0]))))
            case "qkv":  # for each key-value head: its query heads, then its key, then its value
                groups = self._pretrained.config.num_key_value_heads
                return mine(torch.cat([tensor.unflatten(0, (groups, -1)) for tensor in tensors], 1).flatten(0, 1))
            case "gated":  # this rank's gate rows, then its up rows
                return torch.cat([mine(tensor) for tensor in tensors])
            case "columns":
                return mine(tensors[0], 1)

    def _whole(self, entry: _Entry) -> list[Tensor]:
        shards = [entry.parameter.detach()]
        if entry.split != "none" and self._tp.size() > 1:
            shards = [torch.empty_like(shards[0]) for _ in range(self._tp.size())]
            dist.all_gather(shards, entry.parameter.detach(), group=self._tp)
        rows = [self._shapes[name][0] for name in entry.names]
        match entry.split:
            case "none":
                return shards
            case "vocab":
                return [torch.cat(shards)[: rows[0]]]
            case "qkv":
                groups = self._pretrained.config.num_key_value_heads
                parts = torch.cat(shards).unflatten(0, (groups, -1)).split([count // groups for count in rows], 1)
                return [part.flatten(0, 1) for part in parts]
            case "gated":
                return [torch.cat(halves) for halves in zip(*(shard.chunk(2) for shard in shards), strict=True)]
            case "columns":
                return [torch.cat(shards, 1)]
