"""Compares a step with Liger's layers to one without. Without a GPU, its kernels run in Triton's interpreter."""

import sys

import numpy
import triton
from liger_kernel.ops import rms_norm
from torch.testing import assert_close
from triton.runtime import interpreter

from arl_trainer.core.ranks import Ranks
from arl_trainer.launch import self_test
from tests.support.runs import resolved
from tests.trainer.learner_contract import learner_for, make_turns, update


def as_scalar(value):
    handle = interpreter.TensorHandle(numpy.array([value], "float32"), triton.language.float32)
    return triton.language.tensor(handle, triton.language.float32)


if __name__ == "__main__":
    ranks = Ranks.from_environment()
    if ranks.device.type == "cpu":  # the interpreter has no libdevice, and passes floats as they are
        convert = interpreter._implicit_cvt
        interpreter._implicit_cvt = lambda value: as_scalar(value) if isinstance(value, float) else convert(value)
        rms_norm.rsqrt = lambda value: triton.language.rsqrt(value)
    with ranks.connected():
        plain = update(learner_for(ranks, sys.argv[1], {}), make_turns()[-2:])
        learner = learner_for(ranks, sys.argv[1], {"liger": True})
        fused = update(learner, make_turns()[-2:])
    layer = learner.policy._model.layers()[0]
    assert all("liger" in module.forward.__module__ for module in (layer.mlp, layer.input_layernorm))
    assert "liger" in sys.modules[type(layer).__module__].apply_rotary_pos_emb.__module__
    assert_close(
        (fused.scores.logprobs, fused.grad_norms), (plain.scores.logprobs, plain.grad_norms), atol=1e-4, rtol=1e-4
    )
    for backend, count in (("transformers", 3), ("megatron", 1)):
        settings = resolved(sys.argv[1], learner__liger=True, learner__backend=backend, model__dtype="float16")
        ligers = [one for one in self_test.comparisons(*settings, ranks.device) if "Liger" in one.kernel]
        assert len(ligers) == count
        self_test.compare(iter(ligers), "float16", "this card")
    print("checked")
