"""Compares each Triton kernel that a run will use with plain PyTorch, on this card, before the model loads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

import arl_kernels
from arl_kernels.adapters._transformers import head_options
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.models.architecture import tree_obstacle
from arl_trainer.models.pretrained import Pretrained

TOKENS = 150  # with the vocabulary, it leaves every last tile partial
VOCAB = 1031
LOGIT_SPREAD = 3
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 2e-2}  # relative, in the L2 norm


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    kernel: str
    avoided_by: str
    inputs: Sequence[Tensor]
    fast: Callable[..., Tensor]
    plain: Callable[..., Tensor]  # it gets the inputs in float32

    def error(self) -> float:
        """The largest over the output and each input's gradient."""
        got = _with_gradients(self.fast, self.inputs)
        want = _with_gradients(self.plain, [tensor.float() for tensor in self.inputs])
        errors = [(ours.float() - exact).norm() / exact.norm() for ours, exact in zip(got, want, strict=True)]
        return torch.stack(errors).max().item()


def check_kernels(config: Config, pretrained: Pretrained, device: torch.device) -> None:
    if device.type == "cuda":
        compare(comparisons(config, pretrained, device), config.model.dtype, torch.cuda.get_device_name(device))
        torch.cuda.empty_cache()


def compare(pending: Iterator[Comparison], dtype: str, card: str) -> None:
    for comparison in pending:
        cause = None
        try:
            error = comparison.error()
        except Exception as failure:  # whatever a compiler or a driver raises
            cause, verdict = failure, f"fails ({type(failure).__name__}: {str(failure).strip()[:300]})"
        else:
            if error <= TOLERANCES[dtype]:
                continue
            verdict = f"differs from plain PyTorch by {error:.1e}"
        raise UsageError(
            f"On {card}, in {dtype}, the kernel {comparison.kernel} {verdict}. "
            f"Pass {comparison.avoided_by} to train without it, and please report this."
        ) from cause


def comparisons(config: Config, pretrained: Pretrained, device: torch.device) -> Iterator[Comparison]:
    source = torch.Generator().manual_seed(0)
    learner, dtype = config.learner, getattr(torch, config.model.dtype)

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=source).to(device, dtype)

    if learner.kernels == "auto":
        yield from _loss_kernels(config, pretrained, normal)
    assert config.rollout.max_context is not None
    takes_trees = not tree_obstacle(pretrained.config, config.rollout.max_context)
    if learner.backend == "transformers" and learner.attention == "torch" and takes_trees:
        yield _flex_attention(pretrained, normal)
    if learner.liger:
        yield from _liger_kernels(config, pretrained, normal)


def _loss_kernels(config: Config, pretrained: Pretrained, normal: Callable[..., Tensor]) -> Iterator[Comparison]:
    width = pretrained.config.hidden_size
    options: dict[str, Any] = head_options(pretrained.config) | {"temperature": config.rollout.temperature}
    # Far flatter or sharper logits would leave gradients so small that sound rounding fails the test.
    spread = LOGIT_SPREAD * config.rollout.temperature / options["logit_scale"] / width**0.5
    hidden, weight = normal(TOKENS, width), normal(VOCAB, width) * spread
    labels = torch.arange(TOKENS, device=hidden.device) * 7 % VOCAB
    ours = partial(Comparison, avoided_by="--learner.kernels torch")

    def head(output: int, hidden: Tensor, weight: Tensor, backend: str) -> Any:
        return arl_kernels.linear_logprobs(hidden, weight, labels, entropy=True, backend=backend, **options)[output]

    for kernel, output in (("head_forward", 0), ("row_pass", 1)):  # only the entropy's gradient needs the second
        fast, plain = (partial(head, output, backend=backend) for backend in ("auto", "torch"))
        yield ours(kernel=kernel, inputs=[hidden, weight], fast=fast, plain=plain)

    logprobs, drift, advantages, entropy = normal(4, TOKENS, dtype=torch.float32)
    bounds = torch.tensor([0, 1, 4, 30, 31, 100, TOKENS], device=hidden.device)
    old = logprobs + config.algorithm.clip_high * drift  # so that some are clipped, and some are not
    given = {"ref_logprobs": logprobs + drift / 2, "rollout_logprobs": old - drift / 4, "entropy": entropy.abs()}
    settings = config.loss_at(1)

    def loss(logprobs: Tensor, backend: str) -> Tensor:
        value, _ = arl_kernels.policy_loss(logprobs, old, advantages, bounds, settings, backend=backend, **given)
        return value

    fast, plain = (partial(loss, backend=backend) for backend in ("auto", "torch"))
    yield ours(kernel="segment_loss", inputs=[logprobs], fast=fast, plain=plain)


def _flex_attention(pretrained: Pretrained, normal: Callable[..., Tensor]) -> Comparison:
    from arl_trainer.learner.transformers.flex import block_attention, block_mask_of

    heads = pretrained.config.num_attention_heads, pretrained.kv_heads, pretrained.kv_heads
    states = [normal(1, count, 2 * TOKENS, pretrained.head_dim) for count in heads]
    order = torch.arange(2 * TOKENS, device=states[0].device)
    ends = torch.where((order >= TOKENS) & (order < TOKENS + 50), TOKENS + 50, 2 * TOKENS)  # a stem with two branches
    visible = (order <= order[:, None]) & (order[:, None] < ends)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (one.repeat_interleave(heads[0] // heads[1], 1) for one in (key, value))
        scores = query @ key.mT / pretrained.head_dim**0.5
        return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value

    fast = partial(block_attention, mask=block_mask_of(ends), scale=pretrained.head_dim**-0.5)
    avoided_by = "--learner.attention flash"
    if states[0].dtype == torch.float32:
        avoided_by += " --model.dtype float16"
    return Comparison(kernel="FlexAttention", avoided_by=avoided_by, inputs=states, fast=fast, plain=plain)


def _liger_kernels(config: Config, pretrained: Pretrained, normal: Callable[..., Tensor]) -> Iterator[Comparison]:
    from liger_kernel import ops
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    model = pretrained.config
    liger = partial(Comparison, avoided_by="--learner.liger false")
    gate, up = normal(2, 8, model.intermediate_size // config.learner.tp)
    if config.learner.backend == "megatron":
        yield liger(
            kernel="Liger's SwiGLU",
            inputs=[gate, up],
            fast=lambda gate, up: ops.LigerFusedGateUpSiLUMulFunction.apply(torch.cat([gate, up], 1), False),
            plain=lambda gate, up: silu(gate) * up,
        )
        return
    name, fused, activation = "SwiGLU", ops.LigerSiLUMulFunction, silu
    if getattr(model, "hidden_activation", None) == "gelu_pytorch_tanh":
        name, fused, activation = "GeGLU", ops.LigerGELUMulFunction, partial(gelu, approximate="tanh")
    yield liger(kernel=f"Liger's {name}", inputs=[gate, up], fast=fused.apply, plain=lambda g, u: activation(g) * u)
    yield liger(
        kernel="Liger's RMSNorm",
        inputs=[normal(8, model.hidden_size), normal(model.hidden_size)],
        fast=lambda states, weight: ops.LigerRMSNormFunction.apply(states, weight, 1e-6),
        plain=lambda states, weight: rms_norm(states, weight.shape, weight, 1e-6),
    )
    angles = normal(1, 8, pretrained.head_dim // 2).repeat(1, 1, 2)

    def rotated(query: Tensor, key: Tensor) -> Tensor:
        states = torch.cat([query, key], 1)
        first, second = states.chunk(2, -1)
        return states * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    yield liger(
        kernel="Liger's RoPE",
        inputs=[normal(1, count, 8, pretrained.head_dim) for count in (model.num_attention_heads, pretrained.kv_heads)],
        fast=lambda query, key: torch.cat(liger_rotary_pos_emb(query, key, angles.cos(), angles.sin()), 1),
        plain=rotated,
    )


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*(leaf.clone() for leaf in leaves))  # Liger's kernels write over their inputs
    result = output.detach().clone()
    upstream = torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)
    return [result, *torch.autograd.grad(output, leaves, upstream)]
