import pytest
import torch
from transformers import AutoModelForCausalLM

from arl_trainer.core.ranks import Ranks
from arl_trainer.engines import builtin, prefix_cache
from tests.support.processes import python
from tests.support.reference import relative_error
from tests.support.runs import train
from tests.support.tiny import save_tiny_model
from tests.trainer.engine_contract import (
    check_adapters,
    check_contract,
    check_logprobs,
    generate,
    mixed_requests,
    request,
)
from tests.trainer.odd_models import ODD


def engine_for(folder, cache_tokens=4096, dtype=torch.float32):
    return builtin.BuiltinEngine(str(folder), dtype, Ranks.from_environment().device, cache_tokens, 4096)


@pytest.mark.parametrize("family", ["qwen3", "llama", "qwen2", "gpt2"])
def test_builtin_keeps_the_contract(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, tie_word_embeddings=family != "qwen2")
    engine = engine_for(folder)
    if family == "gpt2":
        check_logprobs(engine, AutoModelForCausalLM.from_pretrained(folder), mixed_requests())
    else:
        check_contract(engine, folder)


@pytest.mark.parametrize("family", ODD)
def test_builtin_is_exact_for_a_model_that_cannot_take_a_tree(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, **ODD[family][1])
    greedy = [request([3, 4], temperature=1e-3, max_tokens=size) for size in (2, 5)]  # they share tips, then part
    plain, engine = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), engine_for(folder)
    check_logprobs(engine, plain, mixed_requests())
    assert generate(engine, greedy[::-1])[0].tokens == generate(engine_for(folder), greedy[1:])[0].tokens


@pytest.mark.heavy
def test_vllm_keeps_the_contract(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2", tie_word_embeddings=False, hidden_size=128)
    assert "checked" in python("-m", "tests.trainer.engine_contract", folder).stdout


@pytest.mark.heavy
@pytest.mark.slow
def test_vllm_takes_adapters_and_leaves_the_process_group_alone_after_an_error(tiny_model):
    output = python("-m", "tests.trainer.adapter_check", tiny_model).stdout
    assert "checked" in output
    assert "still connected: True" in output


def test_builtin_takes_adapters(tiny_model):
    check_adapters(engine_for(tiny_model, dtype=torch.float16), tiny_model)


def test_a_small_lora_update_reaches_the_engine_and_the_export_whole(cloned, tmp_path, monkeypatch):
    sent = []
    load = builtin.BuiltinEngine.load_adapter

    def record(engine, base, adapter, version):
        sent.append(adapter)
        load(engine, base, adapter, version=version)

    monkeypatch.setattr(builtin.BuiltinEngine, "load_adapter", record)
    settings = {"model__dtype": "bfloat16", "learner__lora_rank": 4, "learner__lr": 1e-5, "sft__steps": 0}
    exported = AutoModelForCausalLM.from_pretrained(train(cloned, tmp_path, **settings) / "model").state_dict()
    start = AutoModelForCausalLM.from_pretrained(cloned, dtype=torch.bfloat16).state_dict()

    assert len(sent[-1].layers) == 14
    for name, (down, up) in sent[-1].layers.items():
        base, change = start[f"{name}.weight"], 32 / 4 * (up.double() @ down.double()).cpu()
        assert relative_error(exported[f"{name}.weight"] - base, change) < 1e-3
        assert relative_error((base + change).bfloat16() - base, change) > 0.3, "a merge in bf16 would have lost it"


@pytest.mark.parametrize("on_torch", [False, True])
def test_builtin_is_exact_under_every_limit(tiny_model, monkeypatch, on_torch):
    if on_torch:  # as on a GPU
        monkeypatch.setattr(builtin, "kernels_for", lambda _: None)
    for module, name, value in (
        (builtin, "MAX_RUNNING", 3),
        (builtin, "PASS_TOKENS", 20),
        (builtin, "DISTRIBUTION_BYTES", 1),
        (prefix_cache, "MAX_GATHERED", 150),
    ):
        monkeypatch.setattr(module, name, value)
    check_logprobs(engine_for(tiny_model, 120), AutoModelForCausalLM.from_pretrained(tiny_model), mixed_requests() * 2)


def counted(folder):
    """An engine, and the list of its passes' token counts."""
    engine, passes = engine_for(folder), []
    engine._model.register_forward_pre_hook(lambda _, args: passes.append(args[0].shape[1]))
    return engine, passes


def test_builtin_drops_finished_rows(tiny_model):
    engine, passes = counted(tiny_model)
    generate(engine, [request([size] * 10, max_tokens=size) for size in (1, 2, 3, 5)])
    assert passes == [40, 3, 2, 1, 1]


def test_builtin_passes_over_each_token_of_a_groups_episodes_once(tiny_model):
    (engine, passes), chats = counted(tiny_model), [tuple(range(50))] * 8
    for number in range(5):
        replies = generate(engine, [request(chat, seed=8 * number + seed) for seed, chat in enumerate(chats)])
        seen = [chat + reply.tokens[:-1] for chat, reply in zip(chats, replies, strict=True)]
        chats = [chat + reply.tokens + (7,) * 20 for chat, reply in zip(chats, replies, strict=True)]
    assert sum(passes) == len({ids[: length + 1] for ids in seen for length in range(len(ids))}) > 8 * 100
    assert len(passes) == 5 * 6


def test_builtin_computes_a_shared_prefix_once(tiny_model):
    engine, passes = counted(tiny_model)
    group = [request([*range(100), 200 + task], seed=seed, max_tokens=1) for task in range(2) for seed in range(8)]
    first = generate(engine, group)
    generate(engine, group)
    generate(engine, [request((*group[0].prompt, *first[0].tokens, 7, 8), max_tokens=1)])
    assert passes == [102, 3]
