"""The real vLLM in float16 takes LoRA adapters. Then an error leaves the process group to the other ranks."""

import atexit
import gc
import sys
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from arl_trainer.core.ranks import Ranks
from tests.support import vllm_on_cpu
from tests.support.runs import engine_of, resolved
from tests.trainer.engine_contract import HALF_LORA, check_adapters


def fail_as_one_of_two_ranks(ranks):
    settings = resolved(sys.argv[1], rollout__engine="vllm", rollout__sleep=True, **HALF_LORA)
    with engine_of(*settings, replace(ranks, size=2)) as engine:
        check_adapters(engine, sys.argv[1])
        print("checked")
        raise InterruptedError


if __name__ == "__main__":
    if not torch.cuda.is_available():
        vllm_on_cpu.install()
    lone = Ranks.from_environment()
    with lone.connected():
        with suppress(InterruptedError):
            fail_as_one_of_two_ranks(lone)
        gc.collect()
        atexit._run_exitfuncs()
        print(f"still connected: {dist.is_initialized()}")
