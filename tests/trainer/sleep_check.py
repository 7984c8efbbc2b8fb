"""Checks that a sleeping vLLM gives the GPU's memory back, and wakes with the weights that it is sent."""

import sys

import torch
from transformers import AutoModelForCausalLM

from arl_trainer.core.ranks import Ranks
from arl_trainer.engines.vllm import VllmEngine
from tests.support.runs import resolved
from tests.trainer.engine_contract import check_logprobs, mixed_requests

CACHE_BYTES = 2 << 30

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).requires_grad_(False)
    shape = model.config
    tokens = CACHE_BYTES // (2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim * 4)
    settings = {"rollout__engine": "vllm", "rollout__sleep": True, "rollout__cache_tokens": tokens}
    ranks = Ranks.from_environment()
    with ranks.connected():
        config, pretrained = resolved(sys.argv[1], **settings)
        engine = VllmEngine(config.for_engine(), pretrained, ranks)
        for version in (1, 2):
            awake, _ = torch.cuda.mem_get_info()
            engine.sleep()
            assert torch.cuda.mem_get_info()[0] - awake > 0.9 * CACHE_BYTES
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
            engine.load_weights(((name, tensor.cuda()) for name, tensor in model.named_parameters()), version=version)
            check_logprobs(engine, model, mixed_requests(), version=version)
        engine.close()
    print("checked")
