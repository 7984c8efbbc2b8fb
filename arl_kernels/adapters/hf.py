"""Token log-probs or a policy loss from any Transformers causal language model, without its logits.

For one call, the output layer runs the kernel, and the model returns the kernel's results. The model's own code after
that layer gets a probe in place of logits. What it does to the probe shows whether the kernel left a step out.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from arl_kernels import LossConfig, LossStats, fused_policy_loss, linear_logprobs, pack_actions
from arl_kernels.adapters._fsdp import require_float32
from arl_kernels.adapters._host import require_version
from arl_kernels.adapters._patches import changed_output
from arl_kernels.adapters._transformers import active_head, as_head, head_options

__all__ = ["logprobs", "policy_loss"]

_PROBE_RANGE = 40  # wide enough for a soft cap to show


def logprobs(
    model: torch.nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    **model_inputs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Return the log-probs of `input_ids[:, 1:]` and, if asked, the entropies, as float32 [B, L - 1].

    Args:
        model: The model, bare or inside DDP, FSDP2 or PEFT.
        input_ids: [B, L].
        attention_mask: [B, L]. Padding is not scored, and returns 0.
        mask: The tokens to score: [B, L] like `input_ids`, or [B, L - 1] like the results. The rest return 0.
        temperature: A number, or a tensor that broadcasts to the results.
        model_inputs: Passed to the model, such as `position_ids`.
    """
    scored = _scored_positions(input_ids, attention_mask, mask)

    def score(hidden: Tensor, weight: Tensor, **options: Any) -> tuple[Tensor, ...]:
        labels = input_ids[:, 1:].to(weight.device)
        results = linear_logprobs(
            hidden, weight, labels, mask=scored.to(weight.device), temperature=temperature, entropy=entropy, **options
        )
        return tuple(result for result in results if result is not None)

    results = _run_with_head(model, score, input_ids, attention_mask, model_inputs)
    entropies = results[1] if entropy else None
    return results[0], entropies


def policy_loss(
    model: torch.nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    mask: Tensor,
    advantages: Tensor,
    config: LossConfig,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    rollout_logprobs: Tensor | None = None,
    segments: Literal["turns", "rows"] = "turns",
    temperature: float | Tensor = 1.0,
    num_tokens: float | Tensor | None = None,
    num_sequences: float | Tensor | None = None,
    loss_scale: float | Tensor | None = None,
    workspace_bytes: int | None = None,
    **model_inputs: Any,
) -> tuple[Tensor, LossStats]:
    """Run the model into `fused_policy_loss`, and return the loss and its statistics.

    The arguments that are not listed are those of `logprobs` and of `fused_policy_loss`. A tensor of values for the
    tokens is [B, L] like `input_ids`, or [B, L - 1] like the results of `logprobs`, or [B] or [B, 1] for whole rows.
    The log-probs and entropies among the statistics are [B, L - 1], and 0 outside the mask.

    Args:
        mask: The action tokens.
        old_logprobs: None means on-policy.
        segments: What the loss treats as one sequence: each unbroken run of the mask, or each row.
    """
    scored = _scored_positions(input_ids, attention_mask, mask)
    given = {
        "advantages": advantages,
        "old_logprobs": old_logprobs,
        "ref_logprobs": ref_logprobs,
        "rollout_logprobs": rollout_logprobs,
    }
    if isinstance(temperature, Tensor) and temperature.dim() > 0:
        given["temperature"] = temperature
    per_token = {name: _shifted(name, values, input_ids) for name, values in given.items() if values is not None}
    arguments: dict[str, Any] = dict.fromkeys(given) | {
        "config": config,
        "temperature": temperature,
        "num_tokens": num_tokens,
        "num_sequences": num_sequences,
        "loss_scale": loss_scale,
        "workspace_bytes": workspace_bytes,
    }
    found: list[LossStats] = []  # only tensors may pass through the model's wrappers

    def loss_of(hidden: Tensor, weight: Tensor, **options: Any) -> tuple[Tensor, ...]:
        padded = [tensor.to(weight.device) for tensor in (scored, input_ids[:, 1:], *per_token.values())]
        cu_seqlens, rows, labels, *packed = pack_actions(padded[0], hidden, *padded[1:], segments=segments)
        packed_arguments: dict[str, Any] = arguments | dict(zip(per_token, packed, strict=True))
        loss, stats = fused_policy_loss(rows, weight, labels, cu_seqlens=cu_seqlens, **packed_arguments, **options)
        found.append(stats)
        return (loss,)

    (loss,) = _run_with_head(model, loss_of, input_ids, attention_mask, model_inputs)
    (stats,) = found
    return loss, replace(stats, logprobs=_unpacked(stats.logprobs, scored), entropy=_unpacked(stats.entropy, scored))


def _shifted(name: str, values: Tensor, input_ids: Tensor) -> Tensor:
    """A value for each of `input_ids[:, 1:]`, or for each row."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} is a {type(values).__name__}, but must be a tensor.")
    batch, length = input_ids.shape
    if values.shape == (batch, length):
        return values[:, 1:]
    if values.shape not in ((batch, length - 1), (batch,), (batch, 1)):
        raise ValueError(
            f"{name} is {tuple(values.shape)}, but must be {(batch, length)} like input_ids, one shorter, "
            f"or {(batch,)} for one value per row."
        )
    return values


def _unpacked(values: Tensor | None, scored: Tensor) -> Tensor:
    assert values is not None
    return values.new_zeros(scored.shape).masked_scatter_(scored.to(values.device), values)


def _run_with_head(
    model: torch.nn.Module,
    head: Callable[..., tuple[Tensor, ...]],
    input_ids: Tensor,
    attention_mask: Tensor | None,
    model_inputs: dict[str, Any],
) -> tuple[Tensor, ...]:
    """Call the model, with `head(hidden[:, :-1], weight, **options)` as its output layer. Return the head's results."""
    require_version("transformers", at_least="5.0", below="6")
    wrappers = _path_to_language_model(model)
    inner = wrappers[-1]
    layer = active_head(inner.get_output_embeddings())
    options = head_options(inner.config)
    state: dict[str, Any] = {}

    def score(hidden: Tensor) -> tuple[Tensor, ...]:
        if hidden.shape[:2] != input_ids.shape:
            raise ValueError(f"The output layer got {tuple(hidden.shape)} for input_ids {tuple(input_ids.shape)}.")
        weight = layer.weight
        return head(hidden[:, :-1].to(weight.device), weight, bias=layer.bias, **options)

    def hand_the_model_a_probe(results: tuple[Tensor, ...]) -> Tensor:
        require_float32(results[0])
        state["results"] = results
        device = results[0].device
        probe = torch.linspace(-_PROBE_RANGE, _PROBE_RANGE, layer.out_features, dtype=torch.float32, device=device)
        state["probe"] = probe
        return probe.clone()[None, None]

    def return_the_results(output: Any) -> tuple[Tensor, ...]:
        if "results" not in state:
            raise TypeError(f"{type(inner).__name__} does not call its output layer, so its logits cannot be replaced.")
        if "probe" in state:  # only the innermost wrapper sees the logits
            _check_probe(inner, state.pop("probe"), output.logits, **options)
        return state["results"]

    with ExitStack() as stack:
        stack.enter_context(as_head(layer, score))
        stack.enter_context(changed_output(layer, hand_the_model_a_probe))
        for wrapper in wrappers:  # FSDP and DDP hang their backward hooks on what each module returns
            stack.enter_context(changed_output(wrapper, return_the_results, first=True))
        inputs = model_inputs | {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
        results: tuple[Tensor, ...] = model(**inputs)
    require_float32(results[0])
    return results


def _path_to_language_model(model: torch.nn.Module) -> list[Any]:
    """The wrappers from the outside in, ending with the model itself."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            path = [model]
            if name:
                for child in name.split("."):
                    path.append(path[-1].get_submodule(child))
            return path
    raise TypeError(f"model is a {type(model).__name__}, which holds no Transformers model with an output layer.")


def _scored_positions(input_ids: Tensor, attention_mask: Tensor | None, mask: Tensor | None) -> Tensor:
    """Which of `input_ids[:, 1:]` to score. A token that is padding, or that follows padding, is left out."""
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids is {tuple(input_ids.shape)}, but must be [batch, length].")
    scored = torch.ones_like(input_ids[:, 1:], dtype=torch.bool)
    if attention_mask is not None and attention_mask.dim() == 2:
        scored &= attention_mask[:, 1:].bool() & attention_mask[:, :-1].bool()
    if mask is not None:
        if mask.shape not in (input_ids.shape, scored.shape):
            raise ValueError(f"mask is {tuple(mask.shape)}, but must be {tuple(input_ids.shape)} or one shorter.")
        if mask.shape == input_ids.shape:
            mask = mask[:, 1:]
        scored &= mask.bool()
    return scored


def _check_probe(model: Any, probe: Tensor, logits: Tensor, logit_scale: float, softcap: float | None) -> None:
    """The model has just treated the probe as logits. It must have done to them what the kernel did."""
    want = probe * logit_scale
    if softcap is not None:
        want = softcap * torch.tanh(want / softcap)
    got = logits.flatten().to(want)
    if len(got) != len(want) or not torch.allclose(got, want, rtol=1e-4, atol=1e-4):
        raise ValueError(
            f"{type(model).__name__} changes its logits in a way that arl_kernels does not know: not as "
            f"logit_scale={logit_scale} and softcap={softcap} would."
        )
