"""The benchmark's model, and smaller ones with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.whole_step.household import game
from benchmarks.whole_step.work import SYSTEM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TENTH = {"num_hidden_layers": 3, "vocab_size": 4915}


def save_tiny(folder):
    return _save(folder, TINY, AutoTokenizer.from_pretrained(MODEL))


def save_tenth(folder):
    """A tenth of the layers and of the vocabulary, so that a step keeps its shapes and its proportions."""
    games = [game(task) for task in range(100)]
    texts = [SYSTEM, "system user assistant", *(" ".join([opening, *later]) for opening, later in games)]
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(texts, TENTH["vocab_size"])
    return _save(folder, TENTH, tokenizer)


def _save(folder, changes, tokenizer):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
