"""Each adapter beside its host's own head, at the host's defaults: `pytest benchmarks/ -k adapters`.

The model has one thin layer, so nearly all the time is the head's. A quarter of the tokens are the response.
Each `_pair` function returns the model, and two functions for the response's log-probs: the host's own, and ours.
"""

from functools import partial
from statistics import median

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.contenders import installed
from benchmarks.meters import interleaved, peak_bytes
from benchmarks.problem import DEVICE, DTYPE, Shape, dtype_name
from tests.support import megatron_on_cpu
from tests.support.processes import lone_process_group


class Case:
    def __init__(self, small):
        if small:
            shape = Shape(tokens=64, width=64, vocab=512)
        elif DEVICE == "cuda":
            shape = Shape(tokens=2048, width=2560, vocab=151936)
        else:
            shape = Shape(tokens=256, width=576, vocab=49152)
        self.length = shape.tokens
        self.width = shape.width
        self.vocab = shape.vocab
        self.ids = torch.randint(self.vocab, (4, self.length), device=DEVICE)
        self.start = self.length * 3 // 4  # of the response
        self.response = (torch.arange(self.length, device=DEVICE) >= self.start).expand_as(self.ids)

    def model(self):
        sizes = {"hidden_size": self.width, "vocab_size": self.vocab, "intermediate_size": 64, "num_hidden_layers": 1}
        config = AutoConfig.for_model("qwen3", num_attention_heads=1, num_key_value_heads=1, head_dim=64, **sizes)
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).to(DEVICE)


def transformers_pair(case):
    from arl_kernels.adapters import hf

    model = case.model()
    targets = case.ids[:, case.start :]

    def own():
        logits = model(case.ids, use_cache=False, logits_to_keep=targets.shape[1] + 1).logits[:, :-1]
        return logits.float().log_softmax(-1).gather(2, targets[..., None])[..., 0]

    def adapted():
        logprobs, _ = hf.logprobs(model, case.ids, mask=case.response)
        return logprobs[:, case.start - 1 :]

    return model, own, adapted


def trl_pair(case):
    """GRPOTrainer marks the prompt with -100, and on a CPU TRL scores those rows all the same."""
    from trl.trainer.utils import add_fused_lm_head

    from arl_kernels.adapters import trl

    model = case.model()
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))

    def run(switch):
        switch()
        try:
            output = model(case.ids, labels=case.ids.masked_fill(~case.response, -100), fused_lm_head=True)
        finally:
            trl.disable()
        return output.log_probs[:, case.start - 1 :]

    return model, partial(run, trl.disable), partial(run, trl.enable)


def verl_pair(case):
    from verl.models.transformers import dense_common
    from verl.utils.experimental.torch_functional import FusedLinearForPPOFunction

    import arl_kernels.adapters.verl  # noqa: F401

    model = case.model()
    labels = case.ids.roll(-1, 1)

    def own():
        hidden = model.model(case.ids, use_cache=False).last_hidden_state
        logprobs, *_ = FusedLinearForPPOFunction.apply(hidden, model.lm_head.weight, labels, 1.0, 512)
        return logprobs[:, case.start - 1 : -1]

    def adapted():
        wanted = labels.masked_fill(~case.response.roll(-1, 1), -100)
        output = dense_common.forward_with_torch_backend(model, case.ids, shift_labels=wanted, use_cache=False)
        return output.log_probs[:, case.start - 1 : -1]

    return model, own, adapted


def megatron_pair(case):
    if DEVICE == "cpu":
        megatron_on_cpu.install()
    from megatron.core import parallel_state

    from arl_kernels.adapters import megatron
    from tests.support.tiny_megatron import tiny_gpt

    parallel_state.initialize_model_parallel()
    model = tiny_gpt(vocab=case.vocab, length=case.length, width=case.width, layers=1, dtype=DTYPE).to(DEVICE)
    labels = case.ids.roll(-1, 1)

    def own():
        losses = model(case.ids, None, None, labels=labels)
        return -losses[:, case.start - 1 : -1]

    def adapted():
        logprobs, _ = megatron.logprobs(model, case.ids, None, None, labels, mask=case.response.roll(-1, 1))
        return logprobs[:, case.start - 1 : -1]

    return model, own, adapted


@pytest.mark.by_name
def test_adapters(report, small):
    hosts = {"transformers": transformers_pair, "trl": trl_pair, "verl": verl_pair, "megatron-core": megatron_pair}
    case = Case(small)
    tolerance = 1e-4 if torch.float32 == DTYPE else 0.1
    rows = []

    def train(model, run):
        torch.autograd.grad(run().mean(), list(model.parameters()))

    with lone_process_group():
        for host in filter(installed, hosts):
            model, own, adapted = hosts[host](case)
            torch.testing.assert_close(adapted(), own(), atol=tolerance, rtol=0)
            baseline = f"{host}'s own head"
            runs = {baseline: partial(train, model, own), f"arl in {host}": partial(train, model, adapted)}
            took = {name: median(times) for name, times in interleaved(runs).items()}
            for name, run in runs.items():
                speedup = took[baseline] / took[name]
                peak_mib = peak_bytes(run) / 2**20
                rows.append({"head": name, "ms": 1e3 * took[name], "peak MiB": peak_mib, "speedup": speedup})
    sizes = f"4 x {case.length} tokens, H {case.width:,}, V {case.vocab:,}"
    report.add("adapters", f"Forward and backward: {sizes}, {dtype_name(DTYPE)}", rows)
