"""Gradients under DDP and FSDP2, when each rank has its own data. One launch of this file runs every check."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from arl_kernels.adapters import hf
from tests.support.cases import ROOT
from tests.support.processes import torchrun
from tests.support.reference import exact_loss, relative_error
from tests.support.tiny import tiny_model


@pytest.mark.heavy
@pytest.mark.no_gpu
def test_the_adapters_and_the_docs_loop_give_the_whole_batchs_gradient():
    assert torchrun(2, "-m", __name__).stdout.count("checked") == 2


def own_distribution(model, ids):
    """Of each next token, from the model's own logits."""
    return torch.distributions.Categorical(logits=model(ids).logits[:, :-1].double())


def wrap(model, wrapping, tied):
    if wrapping == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    units = list(model.model.layers)
    if not tied:
        units += [model.lm_head, model.model.embed_tokens]
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def check_hf_averages_gradients(wrapping, tied):
    model = tiny_model(tie_word_embeddings=tied)
    plain = tiny_model(tie_word_embeddings=tied)
    ids = torch.randint(200, (2, 2, 1, 9))  # ranks, micro-batches
    wrapped = wrap(model, wrapping, tied)
    for batch in ids[dist.get_rank()]:
        logprobs, entropy = hf.logprobs(wrapped, batch, entropy=True)
        (logprobs + entropy).sum().backward()

    both_ranks = ids.view(4, 9)
    distribution = own_distribution(plain, both_ranks)
    scores = distribution.log_prob(both_ranks[:, 1:]) + distribution.entropy()
    (scores.sum() / 2).backward()
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(got.grad if wrapping == "ddp" else got.grad.full_tensor(), want.grad) < 1e-5


def check_hf_refuses_rounded_outputs():
    rounding = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    model = fully_shard(tiny_model(), mesh=init_device_mesh("cpu", (2,)), mp_policy=rounding)
    with pytest.raises(TypeError, match="Unset FSDP's output_dtype"):
        hf.logprobs(model, torch.ones(1, 4).long())


def check_trl_averages_the_head_that_it_gathers():
    from trl.trainer.utils import add_fused_lm_head

    from arl_kernels.adapters import trl

    model = tiny_model("phi", tie_word_embeddings=False)
    plain = tiny_model("phi", tie_word_embeddings=False)
    both_ranks = torch.randint(200, (2, 9))
    (own_distribution(plain, both_ranks).log_prob(both_ranks[:, 1:]).sum() / 2).backward()

    add_fused_lm_head(model)
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    trl.enable()
    ids = both_ranks[dist.get_rank(), None]
    model(ids, labels=ids, fused_lm_head=True).log_probs.sum().backward()
    for got, want in zip(model.lm_head.parameters(), plain.lm_head.parameters(), strict=True):
        assert_close(got.grad.full_tensor(), want.grad, atol=1e-5, rtol=1e-4)


def padded_batches():
    """Four micro-batches of two rows, with several turns in a row. One has no action at all."""
    source = torch.Generator().manual_seed(0)
    for number, length in enumerate((9, 6, 12, 7)):
        attention_mask = torch.ones(2, length, dtype=torch.bool)
        attention_mask[1, -2:] = False
        action_mask = attention_mask & (torch.rand(2, length, generator=source) < 0.6)
        if number == 1:
            action_mask[:] = False
        action_mask[:, 0] = False
        yield {
            "input_ids": torch.randint(200, (2, length), generator=source),
            "attention_mask": attention_mask,
            "action_mask": action_mask,
            "advantages": torch.randn(2, generator=source),
            "noise": 0.004 * torch.randn(2, length, generator=source),
        }


def exact_gradient(model, batches, config):
    """Also gives each batch its old log-probs."""
    new = []
    old = []
    advantages = []
    bounds = [0]
    for batch in batches:
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.double().log_softmax(-1)
        batch["old_logprobs"] = torch.full(batch["input_ids"].shape, torch.nan)
        for row, column in batch["action_mask"].nonzero().tolist():
            new.append(logits[row, column - 1, batch["input_ids"][row, column]])
            batch["old_logprobs"][row, column] = new[-1].detach() + batch["noise"][row, column]
            old.append(batch["old_logprobs"][row, column])
            advantages.append(batch["advantages"][row])
            if not batch["action_mask"][row, column - 1]:
                bounds.append(bounds[-1])
            bounds[-1] += 1
    loss = exact_loss(torch.stack(new), torch.stack(old), torch.stack(advantages), bounds, config)
    return torch.autograd.grad(loss, list(model.parameters()))


def flattened(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def example_under(heading):
    page = (ROOT / "docs" / "kernels.md").read_text()
    example = {}
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], example)
    return example


def check_the_docs_transformers_loop(wrapping, tied):
    example = example_under("From a Transformers model to the loss")
    batches = list(padded_batches())
    want = exact_gradient(tiny_model(tie_word_embeddings=tied).double(), batches, example["CONFIG"])
    model = wrap(tiny_model(tie_word_embeddings=tied), wrapping, tied)
    example["train_step"](model, torch.optim.SGD(model.parameters(), lr=0), batches[dist.get_rank() :: 2])
    got = [one.grad if wrapping == "ddp" else one.grad.full_tensor() for one in model.parameters()]
    assert relative_error(flattened(got), flattened(want)) < 1e-4


def check_the_docs_loop():
    example = example_under("A padded training loop")
    batches = list(padded_batches())
    want = exact_gradient(tiny_model().double(), batches, example["CONFIG"])
    for sharded in (False, True):
        policy = example["Policy"](tiny_model())
        if sharded:
            fully_shard(policy, mesh=init_device_mesh("cpu", (2,)))
        else:
            policy = DistributedDataParallel(policy)
        example["train_step"](policy, torch.optim.SGD(policy.parameters(), lr=0), batches[dist.get_rank() :: 2])
        got = [one.grad.full_tensor() if sharded else one.grad for one in policy.parameters()]
        assert relative_error(flattened(got), flattened(want)) < 1e-4


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for wrapping, tied in (("fsdp2", False), ("fsdp2", True), ("ddp", True)):
        check_hf_averages_gradients(wrapping, tied)
        check_the_docs_transformers_loop(wrapping, tied)
    check_hf_refuses_rounded_outputs()
    check_the_docs_loop()
    check_trl_averages_the_head_that_it_gathers()
    print("checked", flush=True)
    dist.barrier()
    dist.destroy_process_group()
