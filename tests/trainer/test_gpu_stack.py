"""FP8, our attention kernel, vLLM's sleep and its NCCL transfer. They need GPUs and the image's packages."""

import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.processes import python
from tests.support.runs import engine_of, resolved
from tests.support.servers import vllm_server
from tests.support.tiny import save_tiny_model
from tests.trainer.engine_contract import check_logprobs, mixed_requests

pytestmark = pytest.mark.heavy

MEGATRON = {"backend": "megatron", "recompute": True}
# The most log-prob error, the most error in the gradient's norm, and the least cosine of a matrix's first step.
# FP8's are estimates from its 3 bits of mantissa. A wrong mask or weight map is far outside both.
BF16, FP8 = (0.05, 0.05, 0.85), (0.4, 0.25, 0.6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each width is whole FP8 blocks."""
    return save_tiny_model(tmp_path_factory.mktemp("blocks"), hidden_size=128, intermediate_size=256, head_dim=64)


def compared(model, *layouts):
    output = python("-m", "tests.trainer.precision_check", model, *map(json.dumps, layouts)).stdout
    return json.loads(output.rpartition("\nresults ")[2].splitlines()[0])


def assert_within(result, bounds):
    assert result["logprob_error"] < bounds[0], result
    assert result["norm_error"] < bounds[1], result
    assert result["least_cosine"] > bounds[2], result
    assert (result["clipped"], result["dtypes"]) == (0, ["torch.bfloat16"])


@pytest.mark.megatron
@pytest.mark.slow
def test_bf16_is_near_float32(model):
    """On a CPU, this rehearses the tests below."""
    for result in compared(model, MEGATRON, {}):
        assert_within(result, BF16)


@pytest.mark.gpu
@pytest.mark.transformer_engine
def test_transformer_engines_layers_are_taken_where_it_is_installed(model):
    for result in compared(model, MEGATRON, MEGATRON | {"liger": True}):
        assert_within(result, BF16)
        assert (result["layers"], result["fp8"]) == ("Transformer Engine", "off")


@pytest.mark.gpu
def test_both_learners_run_our_attention_kernel(model):
    for result in compared(model, {"kernels": "triton"}, MEGATRON | {"kernels": "triton"}):
        assert_within(result, BF16)
        assert result["attention"] == "triton"


@pytest.mark.gpu
@pytest.mark.transformer_engine
def test_fp8_runs_in_every_linear_layer_and_stays_near_float32(model):
    recipes = {"blockwise": "Float8BlockScaling"}
    if torch.cuda.get_device_capability()[0] == 10:
        recipes["mxfp8"] = "MXFP8BlockScaling"
    bf16, *results = compared(model, MEGATRON, *(MEGATRON | {"fp8": name} for name in recipes))
    for result, recipe in zip(results, recipes.values(), strict=True):
        assert_within(result, FP8)
        assert result["fp8"] == f"{recipe} in 8 linear layers"
        assert result["logprob_error"] > 1.5 * bf16["logprob_error"], "FP8 was ignored"


@pytest.mark.gpu
def test_a_sleeping_vllm_frees_the_gpu(model):
    assert "checked" in python("-m", "tests.trainer.sleep_check", model).stdout


@pytest.mark.gpu(count=2)  # NCCL refuses two ranks on one GPU
def test_weights_reach_a_server_through_nccl(model, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr("arl_trainer.engines.nccl.CHUNK_BYTES", 300_000)
    policy = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    second = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    with vllm_server(model, "--weight-transfer-config", '{"backend": "nccl"}', CUDA_VISIBLE_DEVICES=second) as url:
        settings = {"rollout__engine": "vllm", "rollout__urls": url, "rollout__weights_via": "nccl"}
        for versions in ((1, 2), (3,)):  # the second job finds a server that has had a communicator
            with engine_of(*resolved(model, run__dir=tmp_path, **settings), ranks) as engine:
                for version in versions:
                    for parameter in policy.parameters():
                        parameter += 0.05 * torch.randn_like(parameter)
                    weights = ((name, tensor.cuda()) for name, tensor in policy.named_parameters())
                    engine.load_weights(weights, version=version)
                    check_logprobs(engine, policy, mixed_requests(), version=version)
    assert not list(tmp_path.iterdir())
