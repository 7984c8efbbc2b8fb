"""Token log-probs from any Transformers causal language model, without its logits.

For one call, the output layer runs the kernel, and the model returns the kernel's results. The model's own code after
that layer gets a probe in place of logits. What it does to the probe shows whether the kernel left a step out.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from arl_kernels import linear_logprobs
from arl_kernels.adapters._fsdp import require_float32
from arl_kernels.adapters._host import require_version
from arl_kernels.adapters._patches import changed_output
from arl_kernels.adapters._transformers import active_head, as_head, head_options

__all__ = ["logprobs"]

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
    require_version("transformers", at_least="5.0", below="6")
    wrappers = _path_to_language_model(model)
    inner = wrappers[-1]
    layer = active_head(inner.get_output_embeddings())
    options = head_options(inner.config)
    scored = _scored_positions(input_ids, attention_mask, mask)
    state: dict[str, Any] = {}

    def score(hidden: Tensor) -> tuple[Tensor, ...]:
        if hidden.shape[:2] != input_ids.shape:
            raise ValueError(f"The output layer got {tuple(hidden.shape)} for input_ids {tuple(input_ids.shape)}.")
        weight = layer.weight
        results = linear_logprobs(
            hidden[:, :-1].to(weight.device),
            weight,
            input_ids[:, 1:].to(weight.device),
            mask=scored.to(weight.device),
            temperature=temperature,
            bias=layer.bias,
            entropy=entropy,
            **options,
        )
        return tuple(result for result in results if result is not None)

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
        model_inputs["use_cache"] = False
        results = model(input_ids=input_ids, attention_mask=attention_mask, **model_inputs)
    require_float32(results[0])
    entropies = results[1] if entropy else None
    return results[0], entropies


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
