"""The work that every contender does: a GSPO loss on turns of 64 tokens, and its float64 answer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from arl_kernels.backends.plain import cpu_has_bf16
from arl_kernels.sizes import ceil_div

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
REFERENCE_GAP = 0.5  # of every token's log-prob under the reference policy
SOFTCAP = 30.0
FLOAT16_LOSS_SCALE = 1024.0
# The regularisers' coefficients. They are large, so that the check of each gradient would notice a term's absence.
COEFFICIENT = 1.0
TERMS = {"entropy": "entropy bonus", "kl": "KL penalty", "softcap": "soft cap"}


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    vocab: int
    dtype: torch.dtype = DTYPE
    terms: tuple[str, ...] = ()  # of TERMS
    action_share: float = 1.0

    @property
    def actions(self):
        """How many of the tokens are scored."""
        return max(1, round(self.tokens * self.action_share))

    @property
    def softcap(self):
        return SOFTCAP if "softcap" in self.terms else None

    @property
    def entropy_coef(self):
        return COEFFICIENT if "entropy" in self.terms else 0.0

    @property
    def kl_coef(self):
        return COEFFICIENT if "kl" in self.terms else 0.0

    @property
    def loss_scale(self):
        return FLOAT16_LOSS_SCALE if self.dtype == torch.float16 else 1.0

    def __str__(self):
        """For a test's id and a file's name."""
        parts = [f"{self.tokens}x{self.width}x{self.vocab}", dtype_name(self.dtype), *self.terms]
        if self.action_share < 1:
            parts.append(f"actions{self.action_share:g}")
        return "-".join(parts)

    def in_words(self):
        loss = " + ".join(["GSPO", *(TERMS[term] for term in self.terms)])
        sizes = f"{self.tokens:,} tokens, H {self.width:,}, V {self.vocab:,}"
        return f"{sizes}, {dtype_name(self.dtype)}, {loss}, {100 * self.action_share:g}% action tokens"


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


class Answer(NamedTuple):
    logprobs: torch.Tensor
    grad_hidden: torch.Tensor
    grad_weight: torch.Tensor


def by_turn(values):
    """[A, ...] as [turns, TURN, ...]. A short last turn is filled with zeros."""
    missing = -len(values) % TURN
    if missing:
        values = pad(values, (0, 0) * (values.dim() - 1) + (0, missing))
    return values.unflatten(0, (-1, TURN))


def turn_means(values):
    return by_turn(values).sum(1) / by_turn(torch.ones_like(values)).sum(1)


def turn_losses(shape, logprobs, entropy, old, ref, advantages):
    """Each turn's GSPO loss with its regularisers, in plain torch."""
    ratio = turn_means(logprobs - old).exp()
    clipped_ratio = ratio.clamp(1 - CLIP, 1 + CLIP)
    losses = -torch.minimum(ratio * advantages, clipped_ratio * advantages)
    if shape.kl_coef:
        gap = ref - logprobs
        losses = losses + shape.kl_coef * turn_means(gap.exp() - gap - 1)
    if shape.entropy_coef:
        losses = losses - shape.entropy_coef * turn_means(entropy)
    return losses


class Problem:
    """`hidden` has a row for every token. The other tensors have one for each action token, or for each turn."""

    def __init__(self, shape):
        self.shape = shape
        self.turns = ceil_div(shape.actions, TURN)
        source = torch.Generator(DEVICE).manual_seed(0)

        def normal(*size, scale=1.0):
            return torch.randn(size, generator=source, device=DEVICE).mul_(scale)

        self.hidden = normal(shape.tokens, shape.width).to(shape.dtype).requires_grad_()
        self.weight = normal(shape.vocab, shape.width, scale=3 / shape.width**0.5).to(shape.dtype).requires_grad_()
        self.labels = torch.randint(shape.vocab, (shape.actions,), generator=source, device=DEVICE)
        self.advantages = normal(self.turns)
        self.cu_seqlens = torch.tensor([*range(0, shape.actions, TURN), shape.actions], device=DEVICE)
        # An observation comes before each turn, and all are equally long.
        actions = torch.arange(shape.actions, device=DEVICE)
        self.action_places = actions + (actions // TURN + 1) * (shape.tokens - shape.actions) // self.turns

    def action_rows(self):
        """Every contender pays for this gather, and then for the action tokens alone."""
        return self.hidden if self.shape.actions == self.shape.tokens else self.hidden[self.action_places]

    @cached_property
    def exact(self):
        """The log-probs and the scaled loss's gradients, computed in float64."""
        hidden = self.hidden.detach().double().requires_grad_()
        weight = self.weight.detach().double().requires_grad_()
        results = []
        for first in range(0, self.turns, EXACT_TURNS):
            turns = slice(first, first + EXACT_TURNS)
            rows = slice(turns.start * TURN, turns.stop * TURN)
            logits = hidden[self.action_places[rows]] @ weight.T
            if self.shape.softcap:
                logits = self.shape.softcap * torch.tanh(logits / self.shape.softcap)
            all_logprobs = logits.log_softmax(1)
            logprobs = all_logprobs.gather(1, self.labels[rows, None])[:, 0]
            entropy = -(all_logprobs.exp() * all_logprobs).sum(1) if self.has_bonus else None
            old = logprobs.detach() - LOG_RATIO
            ref = logprobs.detach() + REFERENCE_GAP
            losses = turn_losses(self.shape, logprobs, entropy, old, ref, self.advantages[turns])
            (losses.sum() * self.shape.loss_scale / self.turns).backward()
            results.append(logprobs.detach())
        return Answer(torch.cat(results), hidden.grad.float(), weight.grad.float())

    @cached_property
    def old(self):
        return self.exact.logprobs.float() - LOG_RATIO

    @cached_property
    def ref(self):
        return self.exact.logprobs.float() + REFERENCE_GAP

    @property
    def has_bonus(self):
        return self.shape.entropy_coef > 0

    def loss(self, logprobs, entropy):
        return turn_losses(self.shape, logprobs, entropy, self.old, self.ref, self.advantages).mean()
