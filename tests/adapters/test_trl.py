"""The real GRPOTrainer, trained twice from one seed."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from arl_kernels.adapters import trl
from tests.support.processes import torchrun
from tests.support.tiny import save_tiny_model, tiny_model


@pytest.fixture(autouse=True)
def restore():
    yield
    trl.disable()


def train(folder, lora, settings):
    set_seed(0)
    config = GRPOConfig(
        output_dir=str(folder / "out"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        optim="sgd",
        learning_rate=0.1,
        temperature=0.7,
        max_steps=4,
        num_iterations=2,
        num_generations=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_completion_length=8,
        disable_tqdm=True,
        **settings,
    )
    trainer = GRPOTrainer(
        str(folder),
        reward_funcs=lambda completion_ids, **_: [sum(ids) / 1000 for ids in completion_ids],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["up", "The goal is down", "left or right", "Holes: none."]}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None,
    )
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    trainer.train()
    return before, trainer.model.state_dict()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "lora", "settings"),
    [
        ({}, False, {"beta": 0.1, "entropy_coef": 0.05}),
        (
            {"family": "phi", "tie_word_embeddings": False},
            False,
            {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        ),
        ({}, True, {}),
    ],
    ids=["tied-kl-entropy", "untied-bias-gspo", "lora"],
)
def test_trains_to_the_same_weights(tmp_path, monkeypatch, model, lora, settings):
    save_tiny_model(tmp_path, **model)
    before, want = train(tmp_path, lora, settings)
    kernel = Mock(wraps=trl.linear_logprobs)
    monkeypatch.setattr(trl, "linear_logprobs", kernel)
    trl.enable()
    _, got = train(tmp_path, lora, settings)
    assert kernel.call_count >= 8
    assert max((want[name] - before[name]).abs().max() for name in want) > 1e-3
    assert_close(got, want, atol=1e-6, rtol=0)


def test_other_outputs_go_to_trls_own_head_with_a_warning():
    model = tiny_model()
    ids = torch.randint(200, (2, 9))
    add_fused_lm_head(model, outputs=("log_probs", "mean_logits"))
    trl.enable()
    trl.enable()
    with pytest.warns(UserWarning, match="its own head runs"):
        output = model(ids, labels=ids, fused_lm_head=True)
    assert_close(output.mean_logits, model(ids).logits[:, :-1].mean(-1))


@pytest.mark.heavy
def test_the_gradient_of_a_head_that_trl_gathers_is_averaged_over_the_ranks():
    assert torchrun(2, "-m", __name__).stdout.count("checked") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, plain = (tiny_model("phi", tie_word_embeddings=False) for _ in range(2))
    ids = torch.randint(200, (2, 1, 9))
    both_ranks = ids[:, 0]
    all_logprobs = plain(both_ranks).logits[:, :-1].log_softmax(-1)
    (all_logprobs.gather(2, both_ranks[:, 1:, None]).sum() / 2).backward()
    add_fused_lm_head(model)
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (2,)))
    trl.enable()
    model(ids[dist.get_rank()], labels=ids[dist.get_rank()], fused_lm_head=True).log_probs.sum().backward()
    for got, want in zip(model.lm_head.parameters(), plain.lm_head.parameters(), strict=True):
        assert_close(got.grad.full_tensor(), want.grad, atol=1e-5, rtol=1e-4)
    print("checked")
    dist.destroy_process_group()
