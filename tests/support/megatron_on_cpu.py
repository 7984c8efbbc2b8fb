"""Points Megatron-Core's CUDA calls at the CPU. It patches the whole process, and none of Megatron's logic."""

import os
import warnings

import torch
from torch.overrides import TorchFunctionMode


class CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "cpu"}
        result = function(*args, **kwargs)
        asks_for_type_name = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if asks_for_type_name else result


class TorchWithOneDevice:
    """For modules that call torch.device("cuda", torch.cuda.current_device())."""

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def install():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its small fusions, which takes minutes here
    warnings.filterwarnings("ignore", module="megatron|torch.distributed|tests.support")

    def host_rng_state(*_, **__):
        return torch.get_rng_state()

    replacements = {
        "current_device": lambda: "cpu",
        "is_current_stream_capturing": lambda: False,
        "current_stream": torch.cpu.current_stream,
        "synchronize": lambda *_, **__: None,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": host_rng_state,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.cuda.random.get_rng_state = host_rng_state
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    CpuForCuda().__enter__()

    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    rotary_pos_embedding.torch = TorchWithOneDevice()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
