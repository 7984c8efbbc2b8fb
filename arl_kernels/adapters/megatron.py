"""Token log-probs from a Megatron-Core GPTModel, on each rank's vocabulary shard."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from arl_kernels import linear_logprobs
from arl_kernels.adapters._host import require_parameters, require_version
from arl_kernels.adapters._patches import replaced

__all__ = ["logprobs"]

# Each of these changes the logits, or does its work in the output layer's own forward or backward.
_UNSUPPORTED = (
    "mtp_num_layers",
    "use_mup",
    "defer_embedding_wgrad_compute",
    "fp8_output_proj",
    "final_logit_softcapping",
)


def logprobs(
    model: Any,
    tokens: Tensor,
    position_ids: Tensor | None,
    attention_mask: Tensor | None,
    labels: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    entropy: bool = False,
    **model_inputs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run the model, and return the log-probs of `labels` and, if asked, the entropies, as float32 [B, L].

    On any pipeline stage but the last, the first result is the stage's output, for the schedule to send on.

    Args:
        model: A GPTModel, bare or inside Float16Module and DistributedDataParallel.
        labels: [B, L] global ids, already shifted. -100 or a false `mask` returns 0.
        vocab_size: The number of real ids. Without it, the padding rows count, as they do in Megatron's own loss.
        model_inputs: Passed to the model, such as `packed_seq_params`.
    """
    gpt = _checked_gpt(model)
    if not gpt.post_process:
        return model(tokens, position_ids, attention_mask, **model_inputs), None
    layer = gpt.output_layer

    def score(hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        if gpt.config.sequence_parallel:  # the kernel sums the hidden gradient over the group, so the gather must not
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(
                hidden_states, tensor_parallel_output_grad=False, group=layer.tp_group
            )
        tied = gpt.share_embeddings_and_output_weights
        weight = gpt.shared_embedding_or_output_weight() if tied else layer.weight
        results = linear_logprobs(
            hidden_states.transpose(0, 1),
            weight,
            labels,
            mask=mask,
            temperature=temperature,
            bias=layer.bias,
            vocab_size=vocab_size,
            group=layer.tp_group,
            entropy=entropy,
        )
        return tuple(result for result in results if result is not None)

    with replaced(gpt, "_postprocess", score):
        results = model(tokens, position_ids, attention_mask, **model_inputs)
    entropies = results[1] if entropy else None
    return results[0], entropies


def _checked_gpt(model: Any) -> Any:
    """Unwrap the GPTModel, and refuse any setting under which the kernel would give other results than Megatron."""
    require_version("megatron-core", at_least="0.16", below="0.22")
    require_parameters(GPTModel._postprocess, "self hidden_states", exactly=False)
    gpt = model
    while not isinstance(gpt, GPTModel):
        ddp_config = getattr(gpt, "ddp_config", None)
        if getattr(ddp_config, "overlap_param_gather", False):
            raise ValueError("overlap_param_gather waits for the output weight in a hook that never runs. Turn it off.")
        if not hasattr(gpt, "module"):
            raise TypeError(f"model is a {type(model).__name__}, which holds no GPTModel.")
        gpt = gpt.module
    for name in _UNSUPPORTED:
        if getattr(gpt.config, name, None):
            raise ValueError(f"The model's config sets {name}, which this adapter cannot reproduce. Turn it off.")
    if gpt.post_process and type(gpt.output_layer).forward is not tensor_parallel.ColumnParallelLinear.forward:
        raise TypeError(f"The output layer is a {type(gpt.output_layer).__name__}, not a plain ColumnParallelLinear.")
    return gpt
