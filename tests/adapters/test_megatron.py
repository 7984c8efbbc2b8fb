"""A stock GPTModel at TP 2, against Megatron's own vocabulary-parallel loss. The test starts this file on two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.support import megatron_on_cpu
from tests.support.processes import torchrun
from tests.support.reference import assert_gradients_match


@pytest.mark.heavy
@pytest.mark.no_gpu
@pytest.mark.megatron
def test_matches_megatrons_own_loss():
    assert torchrun(2, "-m", __name__).stdout.count("checked") == 2


def check(tied, sequence_parallel):
    from megatron.core import tensor_parallel

    from arl_kernels.adapters import megatron
    from tests.support.tiny_megatron import tiny_gpt

    model = tiny_gpt(tied=tied)
    if sequence_parallel:  # Megatron's torch norms refuse it, so only the decoder's output is split here
        model.decoder.register_forward_hook(lambda *args: tensor_parallel.scatter_to_sequence_parallel_region(args[2]))
        model.decoder.register_forward_pre_hook(lambda *_: setattr(model.config, "sequence_parallel", False))
        model.decoder.register_forward_hook(lambda *_: setattr(model.config, "sequence_parallel", True))
        model.output_layer.sequence_parallel = True
        model.output_layer.allreduce_dgrad = False
    tokens, labels = torch.randint(256, (2, 3, 12))
    upstream = torch.randn(3, 12)
    mask = upstream > -0.5
    got, _ = megatron.logprobs(model, tokens, None, None, labels, mask=mask)
    model.config.sequence_parallel = False
    want = -model(tokens, None, None, labels=labels) * mask
    assert_close(got, want, atol=2e-5, rtol=0)
    assert_gradients_match((got * upstream).sum(), (want * upstream).sum(), list(model.parameters()), 1e-4)

    model.config.mtp_num_layers = 1
    with pytest.raises(ValueError, match="sets mtp_num_layers"):
        megatron.logprobs(model, tokens, None, None, labels)


if __name__ == "__main__":
    megatron_on_cpu.install()
    from megatron.core import parallel_state

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(2)
    for case in ((True, False), (False, False), (False, True)):
        check(*case)
    print("checked")
    dist.destroy_process_group()
