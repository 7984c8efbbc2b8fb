"""verl's fused head under its FSDP engine, scoring the response tokens alone."""

import warnings
from typing import Any

import torch
from torch import Tensor
from verl.models.transformers import dense_common
from verl.utils.experimental.torch_functional import FusedLinearForPPO
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.utils.padding import no_padding_2_padding

from arl_kernels import linear_logprobs
from arl_kernels.adapters._fsdp import require_float32, whole_weight
from arl_kernels.adapters._host import require_parameters
from arl_kernels.adapters._transformers import active_head, as_head, head_options
from arl_kernels.arguments import IGNORED

_stock_prepare = FSDPEngineWithLMHead.prepare_model_inputs
_BACKBONE_INPUTS = (
    "input_ids attention_mask position_ids past_key_values inputs_embeds use_cache output_attentions "
    "output_hidden_states return_dict cache_position"
)
_PATCHED_BACKENDS = ("torch", "liger")  # verl's `impl_backend` settings that lead to the functions replaced here
_RESPONSE_KEYS = {"prompts", "responses", "response_mask"}


def install() -> None:
    """Replace verl's fused head, for the rest of the process."""
    require_parameters(FusedLinearForPPO.forward, "self hidden_states vocab_weights input_ids temperature")
    require_parameters(dense_common.forward_base_model, f"self {_BACKBONE_INPUTS}")
    require_parameters(_stock_prepare, "self micro_batch")
    dense_common.forward_with_torch_backend = _text_model_forward
    FusedLinearForPPO.forward = _bare_head
    FSDPEngineWithLMHead.prepare_model_inputs = _prepare_with_mask


def _text_model_forward(
    self: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    temperature: float = 1.0,
    **inputs: Any,
) -> Any:
    """Replaces the model's forward, and not only verl's head, which never sees the bias, scale and cap."""
    options = head_options(self.config)
    layer = active_head(self.lm_head)
    backbone = {name: inputs[name] for name in _BACKBONE_INPUTS.split() if name in inputs}
    outputs = dense_common.forward_base_model(self, input_ids, attention_mask, position_ids, **backbone)
    if shift_labels is not None:
        targets = shift_labels
    elif labels is not None:
        targets = labels.roll(-1, dims=-1)
    else:
        targets = input_ids.roll(-1, dims=-1)

    def score(hidden: Tensor) -> Any:
        return linear_logprobs(
            hidden, layer.weight, targets, temperature=temperature, bias=layer.bias, entropy=True, **options
        )

    with as_head(layer, score):
        log_probs, entropy = layer(outputs[0])
    require_float32(log_probs)
    return dense_common.CausalLMOutputForPPO(
        log_probs=log_probs,
        entropy=entropy,
        past_key_values=outputs.past_key_values,
        hidden_states=outputs.hidden_states,
        attentions=outputs.attentions,
    )


def _bare_head(
    self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> Any:
    """Replaces verl's head itself, for the families that have a forward of their own in verl."""
    return linear_logprobs(hidden_states, whole_weight(vocab_weights), input_ids, temperature=temperature, entropy=True)


def _prepare_with_mask(self: Any, micro_batch: Any) -> Any:
    """verl's model inputs, with labels that leave out every token but those of the response mask."""
    inputs, output_args = _stock_prepare(self, micro_batch)
    backend = getattr(self.module, "_verl_fused_kernels_backend", None)
    if "temperature" not in inputs or backend not in _PATCHED_BACKENDS:
        message = "verl's own head is running. For arl_kernels', set use_fused_kernels=True and impl_backend=torch."
        warnings.warn(message, stacklevel=2)
        return inputs, output_args
    # Without a mask every row is scored, as verl does. Ulysses slices the rows across ranks.
    if self.use_ulysses_sp or not _RESPONSE_KEYS.issubset(micro_batch.keys()):
        return inputs, output_args
    return inputs | {"shift_labels": _response_labels(micro_batch, inputs)}, output_args


def _response_labels(micro_batch: Any, inputs: dict[str, Any]) -> Tensor:
    """Shifted labels, shaped like the model's `input_ids`, and IGNORED wherever the loss will not look."""
    ids = micro_batch["input_ids"]  # a nested tensor
    flat_ids = ids.values()
    # verl's own slicing says which row it will read for each response token.
    rows = no_padding_2_padding(torch.arange(len(flat_ids), device=ids.device), micro_batch)
    response_mask = micro_batch["response_mask"]
    if response_mask.is_nested:
        response_mask = response_mask.to_padded_tensor(0, tuple(rows.shape))
    rows = rows[response_mask.bool()]
    next_ids = flat_ids[rows + 1]

    labels = torch.full_like(inputs["input_ids"], IGNORED)
    if "shift_labels" in inputs:  # packed into one row
        labels[0, rows] = next_ids
    else:
        sequences = torch.searchsorted(ids.offsets(), rows, right=True) - 1
        positions = rows - ids.offsets()[sequences]
        labels[sequences, positions] = next_ids
    return labels
