"""Estimates a run's memory for each GPU from its shapes. docs/sizing.md gives the rules."""

from dataclasses import dataclass

import torch

from arl_kernels.schedule import GPU_WORKSPACE_BYTES
from arl_trainer.config.schema import Config
from arl_trainer.models.pretrained import Pretrained

OVERHEAD_BYTES = 3 << 30  # CUDA's context, NCCL's buffers and fragmentation


@dataclass(frozen=True, slots=True)
class Estimate:
    parts: dict[str, float]
    peak: float


def estimate_memory(config: Config, pretrained: Pretrained, ranks: int) -> Estimate:
    learner, rollout = config.learner, config.rollout
    size = getattr(torch, config.model.dtype).itemsize
    shapes = pretrained.shapes()
    total = sum(shape.numel() for shape in shapes.values())
    trained = total
    if learner.lora_rank:
        trained = sum(learner.lora_rank * sum(shape) for name, shape in shapes.items() if "_proj.weight" in name)

    shards = ranks if learner.fsdp else learner.tp * learner.pp
    trained_size = 4 if learner.fsdp else size  # FSDP2's shards are the master weights
    weights = (trained * trained_size + (total - trained) * size) / shards
    gradients = trained * 4 / shards
    state_size = 8 if trained_size == 4 else 12  # two moments, and a master weight if there is none yet
    optimizer = trained * state_size / (ranks if learner.backend == "megatron" else shards)
    reference = trained * trained_size / shards if config.algorithm.needs_reference else 0
    networks = 2 if config.algorithm.needs_critic else 1
    engine_weights, cache = _engine(config, pretrained, total * size, size)
    parts = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": optimizer,
        "critic": (weights + gradients + optimizer) * (networks - 1),  # it reuses the room of the policy's activations
        "reference": reference,
        "activations": _activations(config, pretrained, size) + _fp8_weights(config, total),
        "engine": engine_weights + cache,
        "overhead": OVERHEAD_BYTES,
    }

    free_while_training = cache if rollout.engine == "builtin" else 0.0
    if rollout.sleep:
        free_while_training = parts["engine"]
    free_while_playing = parts["activations"]
    if learner.offload:
        free_while_playing += (gradients + optimizer) * networks + reference
    return Estimate(parts, sum(parts.values()) - min(free_while_training, free_while_playing))


def _engine(config: Config, pretrained: Pretrained, model_bytes: int, size: int) -> tuple[float, float]:
    """The bytes of its own weights, and of its KV cache."""
    learner, rollout = config.learner, config.rollout
    if rollout.urls:
        return 0, 0
    shares_weights = rollout.engine == "builtin" and learner.backend == "transformers" and not learner.fsdp
    if learner.lora_rank and not config.sends_adapter:
        shares_weights = False
    token_bytes = 2 * pretrained.config.num_hidden_layers * pretrained.kv_heads * pretrained.head_dim * size
    return 0 if shares_weights else model_bytes / rollout.tp, rollout.cache_tokens * token_bytes / rollout.tp


def _fp8_weights(config: Config, parameters: int) -> float:
    """A layer keeps its weights in FP8 until its backward pass. Under recomputation, that is one layer at a time."""
    learner = config.learner
    return 0 if learner.fp8 == "none" or learner.recompute else parameters / learner.tp


def _activations(config: Config, pretrained: Pretrained, size: int) -> float:
    """The first pipeline stage holds `pp` packs of its share of the layers, so `pp` changes nothing here."""
    model, learner = pretrained.config, config.learner
    hidden, layers = model.hidden_size, model.num_hidden_layers
    attention = 2 * (model.num_attention_heads + pretrained.kv_heads) * pretrained.head_dim
    layer = 6 * hidden + 2 * attention + 4 * (getattr(model, "intermediate_size", None) or 4 * hidden)
    lean, longest = layers * hidden + 2 * layer, max(learner.pack_tokens, config.rollout.max_context or 0)
    whole = learner.pack_tokens if learner.backend == "transformers" else longest  # which recomputes a longer pass
    kept = max(longest * lean, 0 if learner.recompute else whole * layers * layer)
    head = GPU_WORKSPACE_BYTES + (4 + size) * model.vocab_size * hidden / learner.tp * (not learner.lora_rank)
    return float(kept * size / learner.tp + head)
