"""Our FP8 settings, against the real Megatron-Core and the source of the pinned Transformer Engine.

Transformer Engine loads only beside CUDA, and Megatron imports it if it can, so it is unpacked outside the path.
"""

import ast
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from megatron.core import fp8_utils
from megatron.core.enums import Fp8Recipe
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import utils
from packaging.version import Version

from arl_trainer.commands.doctor import PINS
from arl_trainer.config.sections import LearnerConfig
from arl_trainer.core.errors import UsageError
from arl_trainer.launch import preflight
from arl_trainer.learner.megatron import support, transformer_engine
from arl_trainer.learner.megatron.model import transformer_config
from tests.support.runs import resolved

pytestmark = pytest.mark.megatron


@pytest.fixture(scope="module")
def source():
    places = [str(Path(sys.prefix) / "sources"), *sys.path]
    found = next(iter(metadata.distributions(name="transformer-engine", path=places)), None)
    if found is None:
        pytest.skip(f"Transformer Engine's source is not in {places[0]}, where the Makefile unpacks it.")
    assert found.version == PINS["transformer-engine"]
    return Path(found.locate_file("transformer_engine"))


@pytest.fixture
def megatron_config(tiny_model, monkeypatch):
    if rope_utils.fused_apply_rotary_pos_emb_thd is None:  # the config demands that Transformer Engine brought one
        monkeypatch.setattr(rope_utils, "fused_apply_rotary_pos_emb_thd", object())

    def build(**learner):
        changes = {f"learner__{key}": value for key, value in learner.items()}
        config, pretrained = resolved(tiny_model, learner__backend="megatron", model__dtype="bfloat16", **changes)
        return transformer_config(config.for_network(), pretrained, torch.device("cpu"))

    return build


def set_attention_variables(config):
    """As building a model does."""
    if hasattr(utils, "set_attention_backend"):
        utils.set_attention_backend(config)
    else:
        LanguageModule._set_attention_backend(SimpleNamespace(config=config))


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(Path(path).read_text())) if isinstance(node, kind)]


def function(path, name):
    return next(node for node in nodes(path, ast.FunctionDef) if node.name == name)


def assigned(path, target):
    return [node.value for node in nodes(path, ast.Assign) if ast.unparse(node.targets[0]) == target]


@pytest.mark.parametrize(("name", "recipe"), [("mxfp8", "MXFP8BlockScaling"), ("blockwise", "Float8BlockScaling")])
def test_megatron_turns_each_fp8_setting_into_its_recipe(megatron_config, source, monkeypatch, name, recipe):
    # The recipes are plain Python. Megatron defines its real function only where Transformer Engine imports.
    spec = importlib.util.spec_from_file_location("te_recipes", source / "common/recipe/__init__.py")
    monkeypatch.setitem(sys.modules, spec.name, recipes := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(recipes)
    scope = vars(fp8_utils) | {
        "transformer_engine": SimpleNamespace(common=SimpleNamespace(recipe=recipes)),
        "is_te_min_version": lambda least: Version(PINS["transformer-engine"]) >= Version(least),
    }
    exec(ast.unparse(function(fp8_utils.__file__, "get_fp8_recipe")), scope)

    config = megatron_config(fp8=name, tp=2, recompute=True, liger=True)
    got = scope["get_fp8_recipe"](config)
    assert (type(got).__name__, got.fp8_format) == (recipe, recipes.Format.E4M3)
    assert not any([got.fp8_dpa, got.fp8_mha, config.fp8_dot_product_attention]), "attention stays in bf16"
    assert (config.fp8_param, config.params_dtype) == (False, torch.bfloat16), "the export needs plain weights"
    assert not getattr(config, "fp8_output_proj", False), "the head stays in bf16"
    assert support.FP8_PACK_MULTIPLE % fp8_utils.get_fp8_align_size(Fp8Recipe(config.fp8_recipe)) == 0


def test_fp8_is_off_unless_asked_for(megatron_config):
    assert megatron_config().fp8 is None


def test_our_block_sizes_are_transformer_engines(source):
    (mxfp8,) = assigned(source / "pytorch/constants.py", "MXFP8_BLOCK_SCALING_SIZE")
    (blockwise,) = assigned(source / "pytorch/tensor/float8_blockwise_tensor.py", "self.block_len")
    assert {"mxfp8": mxfp8.value, "blockwise": blockwise.value} == support.FP8_BLOCKS
    assert all(support.FP8_PACK_MULTIPLE % block == 0 for block in support.FP8_BLOCKS.values())


def test_fp8_is_refused_without_transformer_engine(tiny_model, monkeypatch):
    """Megatron alone would train in bf16 without a word."""
    config, _ = resolved(tiny_model, learner__backend="megatron", learner__fp8="mxfp8")
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    with pytest.raises(UsageError, match=r"transformer_engine is not installed.*\[fp8\]"):
        preflight.check_packages(config)
    with pytest.raises(UsageError, match="does not load"):
        transformer_engine.check_usable(config.learner)


def test_an_unfit_gpu_is_refused(monkeypatch):
    hopper = SimpleNamespace(
        is_mxfp8_available=lambda return_reason: (False, "It needs compute capability 10.0."),
        is_fp8_block_scaling_available=lambda return_reason: (True, ""),
    )
    monkeypatch.setitem(sys.modules, "transformer_engine", SimpleNamespace(pytorch=hopper))
    mxfp8, blockwise = (LearnerConfig(backend="megatron", fp8=name) for name in support.FP8_BLOCKS)
    transformer_engine.check_usable(blockwise)
    with pytest.raises(UsageError, match="cannot run: It needs compute capability 10"):
        transformer_engine.check_usable(mxfp8)


def test_another_trainers_attention_variables_do_not_stop_a_run(megatron_config, monkeypatch):
    config = megatron_config()
    monkeypatch.setattr(os, "environ", {"NVTE_FUSED_ATTN": "0"})
    with pytest.raises(AssertionError, match="NVTE_FUSED_ATTN"):
        set_attention_variables(config)
    transformer_engine.clear_attention_variables()
    set_attention_variables(config)


@pytest.mark.parametrize(
    ("changes", "is_used"),
    [
        ({"model__dtype": "bfloat16"}, True),
        ({"model__dtype": "float32"}, False),
        ({"model__dtype": "bfloat16", "learner__kernels": "torch"}, False),
        ({"model__dtype": "bfloat16", "learner__kernels": "torch", "learner__fp8": "mxfp8"}, True),
    ],
)
def test_its_layers_are_taken_in_16_bits_where_it_is_installed(tiny_model, monkeypatch, changes, is_used):
    config = resolved(tiny_model, learner__backend="megatron", **changes)[0].for_network()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "transformer_engine", SimpleNamespace(__spec__=object()))
    assert support.uses_transformer_engine(config) == is_used


def test_fp8_refuses_widths_that_are_not_whole_blocks(tiny_model):
    layout = {"learner__backend": "megatron", "learner__fp8": "mxfp8", "learner__tp": 2}
    config, pretrained = resolved(tiny_model, **layout)
    with pytest.raises(UsageError, match="blocks of 32, but the feed-forward layer is 48 wide on each rank"):
        support.check_supported(config.for_network(), pretrained)
