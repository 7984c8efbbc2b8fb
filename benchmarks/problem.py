"""The work that every contender does: a GSPO loss on turns of 64 tokens, and its float64 answer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from arl_kernels.backends.plain import cpu_has_bf16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    KIND = "gpu"
elif cpu_has_bf16():
    KIND = "cpu-bf16"
else:
    KIND = "cpu-float32"
DTYPE = torch.float32 if KIND == "cpu-float32" else torch.bfloat16
TURN = 64  # tokens
EXACT_TURNS = 8  # whose float64 logits are held at once
LOG_RATIO = 0.05  # of every token; inside the clip band, so that every turn has a gradient
CLIP = 0.2  # wide, so that a contender's rounded logits do not move a turn across it


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    vocab: int
    softcap: float | None = None
    entropy_coef: float = 0.0

    def __str__(self):
        name = f"{self.tokens}x{self.width}x{self.vocab}"
        if self.softcap:
            name += "-cap"
        if self.entropy_coef:
            name += "-entropy"
        return name


class Answer(NamedTuple):
    logprobs: torch.Tensor
    grad_hidden: torch.Tensor
    grad_weight: torch.Tensor


def turn_loss(logprobs, old, advantages):
    """GSPO in plain torch, on [turns, TURN]."""
    ratio = (logprobs - old).mean(1).exp()
    clipped_ratio = ratio.clamp(1 - CLIP, 1 + CLIP)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()


class Problem:
    def __init__(self, shape):
        self.shape = shape
        self.turns = shape.tokens // TURN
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
        """The log-probs and the loss's gradients, computed in float64."""
        hidden = self.hidden.detach().double().requires_grad_()
        weight = self.weight.detach().double().requires_grad_()
        results = []
        for first in range(0, self.turns, EXACT_TURNS):
            turns = slice(first, first + EXACT_TURNS)
            rows = slice(turns.start * TURN, turns.stop * TURN)
            logits = hidden[rows] @ weight.T
            if self.shape.softcap:
                logits = self.shape.softcap * torch.tanh(logits / self.shape.softcap)
            all_logprobs = logits.log_softmax(1)
            logprobs = all_logprobs.gather(1, self.labels[rows, None]).view(-1, TURN)
            loss = turn_loss(logprobs, logprobs.detach() - LOG_RATIO, self.advantages[turns])
            if self.has_bonus:
                entropy = -(all_logprobs.exp() * all_logprobs).sum(1)
                loss = loss - self.shape.entropy_coef * entropy.mean()
            (loss * len(logprobs) / self.turns).backward()
            results.append(logprobs.detach().flatten())
        return Answer(torch.cat(results), hidden.grad.float(), weight.grad.float())

    @cached_property
    def old(self):
        return self.exact.logprobs.float() - LOG_RATIO

    @property
    def has_bonus(self):
        return self.shape.entropy_coef > 0

    def loss(self, logprobs, entropy):
        loss = turn_loss(logprobs.view(-1, TURN), self.old.view(-1, TURN), self.advantages)
        if self.has_bonus:
            loss = loss - self.shape.entropy_coef * entropy.mean()
        return loss
