from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from arl_kernels import LossConfig
from arl_kernels.adapters import _host, hf
from tests.support.reference import assert_gradients_match, exact_loss, relative_error
from tests.support.tiny import FAMILIES, tiny_model


def own_scores(model, ids, attention_mask=None, temperature=1.0):
    logits = model(input_ids=ids, attention_mask=attention_mask).logits[:, :-1]
    distribution = torch.distributions.Categorical(logits=logits.double() / temperature)
    return torch.stack([distribution.log_prob(ids[:, 1:]), distribution.entropy()])


def trained(model):
    """Phi's and Qwen2's key biases have a gradient that is only rounding noise."""
    return [p for name, p in model.named_parameters() if p.requires_grad and not name.endswith("k_proj.bias")]


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_models_own_logits(family):
    model = tiny_model(family, **FAMILIES[family]).eval()
    ids = torch.randint(200, (3, 12))
    mask = torch.rand(3, 12) < 0.7
    attention_mask = torch.ones_like(ids)
    attention_mask[0, :3] = attention_mask[1, -2:] = 0
    scored = (mask & attention_mask.bool())[:, 1:]
    scored[0, 2] = False  # the first real token follows padding
    got = torch.stack(hf.logprobs(model, ids, attention_mask, mask=mask, temperature=0.7, entropy=True))
    want = own_scores(model, ids, attention_mask, 0.7) * scored  # so the model is also as it was before the call
    assert_close(got.double(), want, atol=2e-5, rtol=0)
    upstream = torch.randn_like(got)
    assert_gradients_match((got * upstream).sum(), (want * upstream).sum(), trained(model), 1e-4)
    assert torch.equal(hf.logprobs(model, ids, attention_mask, mask=mask[:, 1:], temperature=0.7)[0], got[0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("segments", "bounds"), [("turns", [0, 2, 5, 8]), ("rows", [0, 5, 8])])
def test_the_policy_loss_matches_the_models_own_logits(family, segments, bounds):
    model = tiny_model(family, **FAMILIES[family]).eval()
    ids = torch.randint(200, (2, 9))
    attention_mask = torch.tensor([[1] * 9, [1] * 7 + [0] * 2])
    mask = torch.tensor([[0, 0, 1, 1, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 1, 1, 1]])  # it runs into the padding
    scored = (mask * attention_mask).bool()[:, 1:]
    temperature = torch.tensor([0.7, 1.2])
    logprobs, entropy = own_scores(model, ids, attention_mask, temperature[:, None, None])
    old, ref = (logprobs.detach().float() + 0.1 * torch.randn(2, 2, 8)).masked_fill(~scored, torch.nan)
    advantages = torch.tensor([1.0, -2.0])
    config = LossConfig(objective="gspo", aggregation="seq-mean-token-mean", kl_coef=0.2, entropy_coef=0.1)

    given = {"old_logprobs": old, "ref_logprobs": torch.nn.functional.pad(ref, (1, 0)), "temperature": temperature}
    got, stats = hf.policy_loss(
        model, ids, attention_mask, mask=mask, advantages=advantages, config=config, segments=segments, **given
    )

    gains = advantages[:, None].expand(2, 8)[scored]
    want = exact_loss(logprobs[scored], old[scored], gains, bounds, config, ref[scored], entropy[scored])
    assert got.item() == pytest.approx(want.item(), abs=1e-5)
    assert_close(
        (stats.logprobs, stats.entropy), (logprobs * scored, entropy * scored), atol=2e-5, rtol=0, check_dtype=False
    )
    assert_gradients_match(got, want, trained(model), 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"advantages": torch.ones(3)}, r"advantages is \(3,\)"),
        ({"old_logprobs": torch.ones(2, 2)}, r"old_logprobs is \(2, 2\)"),
        ({"config": LossConfig(kl_coef=0.1)}, "ref_logprobs is missing"),
        ({"segments": "tokens"}, "segments is 'tokens'"),
    ],
)
def test_a_bad_argument_of_the_policy_loss_is_named(change, message):
    ids = torch.ones(2, 5).long()
    arguments = {"mask": ids, "advantages": torch.ones(2), "config": LossConfig()}
    with pytest.raises(ValueError, match=message):
        hf.policy_loss(tiny_model(), ids, **arguments | change)


def test_lora():
    settings = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model(), settings)
    ids = torch.randint(200, (2, 9))
    got, entropy = hf.logprobs(model, ids)
    assert entropy is None
    assert_gradients_match(got.sum(), own_scores(model, ids)[0].sum(), trained(model), 1e-4)


def test_a_head_that_peft_saves_whole():
    settings = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = get_peft_model(tiny_model(tie_word_embeddings=False), settings)
    ids = torch.randint(200, (2, 9))
    model.get_output_embeddings().modules_to_save["default"].weight.data *= 2
    assert_gradients_match(hf.logprobs(model, ids)[0].sum(), own_scores(model, ids)[0].sum(), trained(model), 1e-4)
    with model.disable_adapter():
        assert_close(hf.logprobs(model, ids)[0].double(), own_scores(model, ids)[0], atol=2e-5, rtol=0)


def test_threads_that_share_a_model_each_get_their_own_result():
    model = tiny_model().eval().requires_grad_(False)
    batches = torch.randint(200, (3, 2, 9))
    want = [own_scores(model, ids)[0] for ids in batches]
    together = Barrier(3, timeout=60)

    def meet(*_):
        together.wait()

    with model.model.norm.register_forward_hook(meet), ThreadPoolExecutor(3) as threads:
        scored = [threads.submit(hf.logprobs, model, ids) for ids in batches[:2]]
        plain = threads.submit(own_scores, model, batches[2])
        got = [one.result()[0].double() for one in (*scored, plain)]
    assert_close(got, want, atol=2e-5, rtol=0)
    assert "forward" not in vars(model.lm_head)


def test_refuses_what_it_cannot_reproduce():
    ids = torch.randint(200, (2, 9))
    adapted = get_peft_model(tiny_model(tie_word_embeddings=False), LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(TypeError, match="must be a plain Linear"):
        hf.logprobs(adapted, ids)
    with pytest.raises(ValueError, match="sets logits_soft_cap"):
        hf.logprobs(tiny_model(logits_soft_cap=30.0), ids)
    ignored_by_the_model = tiny_model("llama", logit_scale=0.5)
    with pytest.raises(ValueError, match="changes its logits in a way that arl_kernels does not know"):
        hf.logprobs(ignored_by_the_model, ids)
    assert ignored_by_the_model(ids).logits.shape[:2] == ids.shape


def test_a_host_of_another_version_or_signature_is_refused():
    with pytest.raises(RuntimeError, match=r"needs transformers>=3\.0,<4"):
        _host.require_version("transformers", at_least="3.0", below="4")
    with pytest.raises(RuntimeError, match=r"takes \(got, want\), but this adapter was written for \(want, got\)"):
        _host.require_parameters(relative_error, "want got")
