"""A model on the C++ layers, against Transformers' own layers in float64."""

from copy import deepcopy

import pytest
import torch

from arl_kernels.backends.cpu_layers import kernels_for
from arl_trainer.models.lean import FAMILIES, make_lean
from tests.support.reference import relative_error
from tests.support.tiny import tiny_model

PADDING = 5
MODELS = [(family, {}) for family in FAMILIES] + [
    ("llama", {"mlp_bias": True, "attention_bias": True}),
    ("mistral", {"sliding_window": 9}),
    ("phi", {}),  # of which only the linear layers change
]
DTYPES = [dtype for dtype in (torch.float32, torch.bfloat16) if kernels_for(dtype)]
TOKENS = torch.arange(2 * 41).view(2, 41) % 30


def lean_copy(model):
    copy = deepcopy(model)
    make_lean(copy, kernels_for(model.dtype))
    return copy


def logits_and_gradient(model):
    logits = model(TOKENS, use_cache=False).logits
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    logits.backward(upstream.to(logits.dtype))
    grads = []
    for parameter in model.parameters():
        parts = [grad for grad in (parameter.grad, getattr(parameter, "main_grad", None)) if grad is not None]
        if parameter.requires_grad:
            grads.append(sum(parts).double().flatten())
    return logits.detach(), torch.cat(grads)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_lean_layers_are_as_exact_as_the_usual_ones(family, changes, dtype):
    usual = tiny_model(family, pad_token_id=PADDING, **changes).eval().to(dtype)
    lean, adding, exact = lean_copy(usual), lean_copy(usual), deepcopy(usual).double()
    for parameter in adding.parameters():
        parameter.main_grad = torch.zeros(parameter.shape)

    wanted = logits_and_gradient(exact)
    allowed = [1.5 * relative_error(*pair) + 1e-6 for pair in zip(logits_and_gradient(usual), wanted, strict=True)]
    for model in (lean, adding):
        for got, want, bound in zip(logits_and_gradient(model), wanted, allowed, strict=True):
            assert relative_error(got, want) < bound
    assert adding.lm_head.weight.grad is None or family not in FAMILIES

    trained = lean(TOKENS).logits
    with torch.no_grad():  # or rounding would enter the importance ratio
        assert torch.equal(lean(TOKENS).logits, trained)


def test_a_frozen_weight_gets_no_gradient():
    usual = tiny_model().eval()
    for name, parameter in usual.named_parameters():
        parameter.requires_grad_("up_proj" in name)
    lean = lean_copy(usual)
    assert relative_error(logits_and_gradient(lean)[1], logits_and_gradient(usual)[1]) < 1e-5
    assert all(parameter.grad is None for parameter in lean.parameters() if not parameter.requires_grad)


def test_lean_layers_keep_less():
    def bytes_kept(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.untyped_storage()), id):
            model.model(TOKENS)
        weights = {parameter.data_ptr() for parameter in model.parameters()}
        return sum({held.data_ptr(): held.nbytes() for held in kept if held.data_ptr() not in weights}.values())

    usual = tiny_model()
    assert bytes_kept(lean_copy(usual)) < 0.8 * bytes_kept(usual)
