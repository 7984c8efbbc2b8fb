"""The real GRPOTrainer, trained twice from one seed."""

from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from arl_kernels.adapters import trl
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
