"""The floating-point operations of training a model, counted as for model FLOPs utilisation (MFU)."""

from arl_trainer.core.records import Work
from arl_trainer.models.pretrained import Pretrained

TRAINED = 6  # for a weight and a token: a multiply-add in the forward pass, and two in the backward pass
FROZEN = 4  # the same, with no gradient for the weight
ATTENTION = 12  # for a query, a key and an entry of a head: two multiply-adds forward, and four backward


def training_flops(pretrained: Pretrained, work: Work, *, lora: bool, critic: bool) -> int:
    """Of the layers' products, attention and the head. Recomputation does not count."""
    model = pretrained.config
    for_each_weight = FROZEN if lora else TRAINED
    products = for_each_weight * _weights_for_a_token(pretrained) * work.tokens
    head_entries = model.num_hidden_layers * model.num_attention_heads * pretrained.head_dim
    attention = ATTENTION * head_entries * work.attended_pairs
    head = for_each_weight * model.vocab_size * model.hidden_size * work.action_tokens
    networks = 2 if critic else 1
    return int(networks * (products + attention) + head)


def _weights_for_a_token(pretrained: Pretrained) -> int:
    """Of the layers' matrices. In a mixture of experts, a token meets only a few of them."""
    model = pretrained.config
    active_experts = getattr(model, "num_experts_per_tok", None)
    total = 0
    for name, shape in pretrained.shapes().items():
        is_stack_of_experts = ".experts." in name and len(shape) == 3
        if is_stack_of_experts and isinstance(active_experts, int):
            total += active_experts * shape[1:].numel()
        elif len(shape) > 1 and shape[0] != model.vocab_size:
            total += shape.numel()
    return total
