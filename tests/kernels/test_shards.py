"""The vocabulary-parallel form. The test starts this file on three ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs
from tests.support import triton_on_cpu
from tests.support.processes import torchrun
from tests.support.reference import exact_logprobs, exact_loss, head_inputs, relative_error


@pytest.mark.heavy
def test_three_shards_match_the_whole_vocabulary():
    assert torchrun(3, "-m", __name__).stdout.count("checked") == 3


def check(backend, vocab, spread, softcap, workspace_bytes, dtype=torch.float32):
    torch.manual_seed(0)
    hidden, weight, labels = head_inputs(40, 24, 384, dtype, spread)
    tolerance = 1e-4 if dtype == torch.float32 else 5e-3
    bias = torch.randn(384, requires_grad=True)
    advantages = torch.randn(40)
    bounds = [0, 3, 30, 40]
    weight.data[vocab:] = torch.nan
    labels = labels % vocab
    mine = slice(128 * dist.get_rank(), 128 * (dist.get_rank() + 1))
    config = LossConfig(objective="gspo", entropy_coef=0.1)
    options = {"bias": bias[mine], "softcap": softcap, "vocab_size": vocab, "group": dist.group.WORLD}
    options |= {"workspace_bytes": workspace_bytes, "backend": backend}

    exact = exact_logprobs(hidden, weight[:vocab], labels, bias=bias[:vocab], softcap=softcap)
    scores = linear_logprobs(hidden, weight[mine], labels, entropy=True, **options)
    assert_close(scores, exact, atol=2e-5 * spread / 3, rtol=0, check_dtype=False)
    loss, _ = fused_policy_loss(hidden, weight[mine], labels, None, advantages, torch.tensor(bounds), config, **options)
    pairs = (
        (scores[0] @ advantages, exact[0] @ advantages.double()),
        (loss, exact_loss(exact[0], exact[0].detach(), advantages, bounds, config, entropy=exact[1])),
    )
    for pair in pairs:
        got, want = (torch.autograd.grad(output, (hidden, weight, bias), retain_graph=True) for output in pair)
        assert relative_error(got[0], want[0]) < tolerance  # already summed over the ranks
        assert max(relative_error(got[i][mine], want[i][mine]) for i in (1, 2)) < tolerance


if __name__ == "__main__":
    triton_on_cpu.install()
    triton_on_cpu.pretend_card(9)
    dist.init_process_group("gloo")
    for name in ("cpu", "torch", "triton"):
        check(name, vocab=384, spread=3.0, softcap=5.0, workspace_bytes=None)
        check(name, vocab=201, spread=3.0, softcap=None, workspace_bytes=16_000)  # the last shard is all padding
        check(name, vocab=300, spread=40.0, softcap=None, workspace_bytes=None)  # trips the overflow guard
    check("triton", vocab=201, spread=3.0, softcap=None, workspace_bytes=None, dtype=torch.float16)
    print("checked")
    dist.destroy_process_group()
