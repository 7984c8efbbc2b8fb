"""`arl train` itself on the fake card, from cloning to a resume. The model is so small that every value is real.

It takes `arl train`'s arguments. Triton's kernels compute nothing here, so torch's stand in for them.
"""

import sys
from unittest.mock import patch

import torch

from arl_trainer.cli import main
from tests.support.fake_gpu import device, memory, operators
from tests.support.hardware import H100


def attention(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
    return scores.masked_fill(~attn_mask, -1e30).softmax(-1).to(value.dtype) @ value


def flex_attention(query, key, value, *, block_mask, scale, **_):
    order = torch.arange(query.shape[2], device=query.device)
    return attention(query, key, value, block_mask.mask_mod(0, 0, order[:, None], order), scale=scale)


def rms_norm(states, _shape, weight, epsilon):
    scale = (states.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (states * scale).to(weight.dtype) * weight


if __name__ == "__main__":
    memory.REAL_BYTES = operators.REAL_BYTES = 1 << 30
    device.install(H100)
    torch.nn.functional.scaled_dot_product_attention = attention
    torch.nn.functional.rms_norm = rms_norm
    patch("arl_kernels.attention.flex._compiled", lambda: flex_attention).start()
    for steps in ("1", "2"):
        main(["train", *sys.argv[1:], "--learner.kernels=torch", "--run.steps", steps])
