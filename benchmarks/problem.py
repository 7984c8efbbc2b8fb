"""The work that every contender does: a GSPO loss on turns of 64 tokens, and its float64 answer."""

from dataclasses import dataclass
from functools import cached_property

import torch

from arl_kernels.backward import cpu_has_bf16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KIND = "gpu" if DEVICE == "cuda" else "cpu-bf16" if cpu_has_bf16() else "cpu-float32"
DTYPE = torch.float32 if KIND == "cpu-float32" else torch.bfloat16
TURN = 64
CLIP = 0.2  # wide, so that a contender's rounded logits do not move a turn across it


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    vocab: int
    softcap: float | None = None
    entropy_coef: float = 0.0

    def __str__(self):
        sizes = f"{self.tokens}x{self.width}x{self.vocab}"
        return sizes + ("-cap" if self.softcap else "") + ("-entropy" if self.entropy_coef else "")


def turn_loss(logprobs, old, advantages):
    """GSPO in plain torch, on [turns, TURN]."""
    ratio = (logprobs - old).mean(1).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


class Problem:
    def __init__(self, shape):
        self.shape, self.turns = shape, shape.tokens // TURN
        source = torch.Generator(DEVICE).manual_seed(0)

        def normal(*size, scale=1.0):
            return torch.randn(size, generator=source, device=DEVICE).mul_(scale)

        self.hidden = normal(shape.tokens, shape.width).to(DTYPE).requires_grad_()
        self.weight = normal(shape.vocab, shape.width, scale=3 / shape.width**0.5).to(DTYPE).requires_grad_()
        self.labels = torch.randint(shape.vocab, (shape.tokens,), generator=source, device=DEVICE)
        self.advantages = normal(self.turns)
        self.cu_seqlens = torch.arange(0, shape.tokens + 1, TURN, device=DEVICE)

    @cached_property
    def exact(self):
        """Float64 log-probs and gradients. The old log-probs lie a little below these, so nothing is clipped."""
        hidden, weight = (leaf.detach().double().requires_grad_() for leaf in (self.hidden, self.weight))
        results = []
        for first in range(0, self.turns, 8):
            rows = slice(first * TURN, (first + 8) * TURN)
            logits = hidden[rows] @ weight.T
            if self.shape.softcap:
                logits = self.shape.softcap * torch.tanh(logits / self.shape.softcap)
            every = logits.log_softmax(1)
            logprobs = every.gather(1, self.labels[rows, None]).view(-1, TURN)
            loss = turn_loss(logprobs, logprobs.detach() - 0.05, self.advantages[first : first + 8])
            if self.shape.entropy_coef:
                loss = loss + self.shape.entropy_coef * (every.exp() * every).sum(1).mean()
            (loss * len(logprobs) / self.turns).backward()
            results.append(logprobs.detach().flatten())
        return torch.cat(results), hidden.grad.float(), weight.grad.float()

    @cached_property
    def old(self):
        return self.exact[0].float() - 0.05

    @property
    def has_bonus(self):
        return self.shape.entropy_coef > 0

    def loss(self, logprobs, entropy):
        loss = turn_loss(logprobs.view(-1, TURN), self.old.view(-1, TURN), self.advantages)
        return loss - self.shape.entropy_coef * entropy.mean() if self.has_bonus else loss
