"""Counts what one loss call, forward and backward, asks of the fake card."""

import json
import sys

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from arl_kernels import LossConfig, fused_policy_loss
from tests.support.fake_gpu import build_library, device
from tests.support.hardware import H100
from tests.support.processes import python


def counted(folder, cases):
    """Run `count` on each case, a dict of its keywords, in a process that has the fake card."""
    script = "-m", "tests.support.fake_gpu", build_library(folder), __name__
    output = python(*script, json.dumps(cases), CUDA_VISIBLE_DEVICES="").stdout
    return [json.loads(line) for line in output.splitlines()]


def count(memory, kernels, *, tokens, width, vocab, turn=128, dtype="bfloat16", entropy=0.0, scale=1.0, buffer=False):
    """With `buffer`, the call is a trainer's: it announces its scale, and has its labels and offsets on the host."""
    on_card = {"device": "cuda", "dtype": getattr(torch, dtype), "requires_grad": True}
    hidden = torch.empty(tokens, width, **on_card)
    weight = torch.empty(vocab, width, **on_card)
    plan_device = "cpu" if buffer else "cuda"
    labels = torch.randint(vocab, (tokens,)).to(plan_device)
    cu_seqlens = torch.tensor([*range(0, tokens, turn), tokens]).to(plan_device)
    old, advantages = torch.zeros(2, tokens, device="cuda")
    options = {"loss_scale": scale, "weight_grad": torch.empty(vocab, width, device="cuda")} if buffer else {}
    config = LossConfig(objective="gspo", aggregation="seq-mean-token-mean", entropy_coef=entropy)
    upstream = None if scale == 1 else torch.full((), scale, device="cuda")

    operators = _get_current_dispatch_mode()
    for log in (operators.launches, operators.syncs, kernels):
        log.clear()
    before = memory.peak = memory.used
    loss, _ = fused_policy_loss(hidden, weight, labels, old, advantages, cu_seqlens, config, **options)
    loss.backward(upstream)

    gradients = hidden.nbytes * (3 if dtype == "float16" else 1)  # float16's also waits in float32
    if not buffer:
        gradients += 4 * weight.numel()
    launches = [*operators.launches, *kernels]
    return {"launches": launches, "syncs": operators.syncs, "workspace": memory.peak - before - gradients}


if __name__ == "__main__":
    card = device.install(H100)
    for case in json.loads(sys.argv[1]):
        print(json.dumps(count(*card, **case)))
