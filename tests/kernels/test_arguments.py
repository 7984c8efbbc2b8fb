import sys

import pytest
import torch

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs, policy_loss
from tests.support.processes import python

HEAD = {"hidden": torch.zeros(3, 4), "weight": torch.zeros(9, 4), "labels": torch.zeros(3).long()}
LOSS = {"old_logprobs": None, "advantages": torch.ones(3), "cu_seqlens": torch.tensor([0, 3]), "config": LossConfig()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([0, 9, 0])}, "labels holds 9 at flat position 1"),
        ({"labels": torch.tensor([0, 0, -1])}, "labels holds -1"),
        ({"labels": torch.tensor([0, 8, 0]), "vocab_size": 8}, "labels holds 8"),
        ({"labels": torch.zeros(3)}, "labels is torch.float32"),
        ({"labels": torch.zeros(2).long()}, r"labels is \(2,\)"),
        ({"weight": torch.zeros(4, 9)}, "pass weight.T"),
        ({"weight": torch.zeros(9, 4, device="meta")}, "weight is on meta, but hidden is on cpu"),
        ({"weight": torch.zeros(9, 4).bfloat16()}, "weight is torch.bfloat16"),
        ({"bias": torch.zeros(4)}, r"bias is \(4,\)"),
        ({"temperature": 0.0}, "temperature is 0.0"),
        ({"temperature": torch.tensor([1.0, 0.0, 1.0])}, "temperature must be finite and at least"),
        ({"temperature": torch.ones(2)}, "does not broadcast"),
        ({"logit_scale": 1e8}, "logit_scale / temperature"),
        ({"softcap": 0.0}, "softcap is 0.0"),
        ({"vocab_size": 10}, "vocab_size is 10"),
        ({"workspace_bytes": 0}, "workspace_bytes is 0"),
        ({"backend": "cuda"}, "backend is 'cuda'"),
        ({"backend": "triton"}, "backend is 'triton', but the tensors are on cpu"),
    ],
)
def test_a_bad_head_argument_is_named(change, message, monkeypatch):
    import arl_kernels.backends.gpu  # noqa: F401  (its kernels read the variable as they are defined)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=message):
        linear_logprobs(**HEAD | change)
    with pytest.raises(ValueError, match=message):
        fused_policy_loss(**HEAD | LOSS | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": LossConfig(kl_coef=0.1)}, "ref_logprobs is missing, but kl_coef needs it"),
        ({"config": LossConfig(tis_cap=2.0)}, "rollout_logprobs is missing"),
        ({"config": LossConfig(entropy_coef=0.1)}, "entropy is missing"),
        ({"advantages": torch.ones(1)}, r"advantages is \(1,\)"),
        ({"logprobs": torch.ones(1, 3)}, "pack_actions"),
        ({"cu_seqlens": torch.tensor([1, 2])}, "offsets, not lengths"),
        ({"cu_seqlens": torch.tensor([0, 4, 3])}, "without falling"),
        ({"cu_seqlens": torch.tensor([0.0, 3.0])}, "int32 or int64"),
        ({"num_tokens": 0}, "num_tokens is 0"),
    ],
)
def test_a_bad_loss_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        policy_loss(**{"logprobs": torch.zeros(3)} | LOSS | change)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "grpo"},
        {"aggregation": "mean"},
        {"kl_estimator": "k4"},
        {"norm_length": 0},
        {"clip_low": 1.1},
        {"clip_high": -0.1},
        {"dual_clip": 1.2},
        {"dual_clip": 3.0, "objective": "gspo"},
        {"tau_pos": 0},
        {"seq_mask_delta": -1},
        {"tis_cap": 0},
        {"kl_coef": float("nan")},
        {"entropy_coef": -1},
    ],
)
def test_a_loss_setting_out_of_range_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} is"):
        LossConfig(**settings)


def test_importing_the_kernels_brings_in_nothing_but_torch():
    script = "import sys, torch; before = set(sys.modules); import arl_kernels; print(*set(sys.modules) - before)"
    added = {name.partition(".")[0] for name in python("-c", script).stdout.split()}
    assert added - {"torch", *sys.stdlib_module_names} == {"arl_kernels"}
