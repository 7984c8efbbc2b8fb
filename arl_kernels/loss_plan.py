"""What a loss op works out on the host before its kernel runs, and the statistics that it reports afterwards."""

import math
from typing import Any

import torch
from torch import Tensor

from arl_kernels.config import LossStats
from arl_kernels.loss_arguments import LossCall
from arl_kernels.records import Terms, Tokens


class LossPlan:
    """A call's segments and denominators, checked on the host."""

    def __init__(self, call: LossCall, rows: Tensor | None = None) -> None:
        """With `rows`, which rise, only those tokens count. `bounds` and `tokens` then leave the others out."""
        self._call = call
        self._rows = None if rows is None else rows.to(call.advantages.device)
        # The backends compute in float32, where a bound that is too large to hold is no bound.
        numbers = call.numbers.masked_fill(call.numbers > torch.finfo(torch.float32).max, math.inf)
        self.terms = Terms(call.objective, call.aggregation, call.kl_estimator, *numbers.tolist())
        self.bounds = call.cu_seqlens.to("cpu", torch.int64).contiguous()
        tokens = len(call.advantages)
        if self.bounds[0] != 0 or self.bounds[-1] != tokens or (self.bounds.diff() < 0).any():
            raise ValueError(
                f"cu_seqlens runs from {int(self.bounds[0])} to {int(self.bounds[-1])}, but must go from 0 to the "
                f"{tokens} tokens without falling. It holds offsets, not lengths."
            )
        if rows is not None:
            self.bounds = torch.searchsorted(rows, self.bounds)
        self.num_tokens = _denominator("num_tokens", call.num_tokens, int(self.bounds[-1]))
        num_sequences = _denominator("num_sequences", call.num_sequences, int((self.bounds.diff() > 0).sum()))
        self.scale = 1 / (self.num_tokens if call.aggregation == "token-mean" else num_sequences)
        if call.aggregation == "seq-mean-token-const":
            self.scale /= self.terms.norm_length

    def tokens(self, logprobs: Tensor, entropy: Tensor | None) -> Tokens:
        """The two arguments hold only the tokens that count."""
        call = self._call
        given = [call.old_logprobs, call.advantages, call.ref_logprobs, call.rollout_logprobs]
        if self._rows is not None:
            given = [None if values is None else values[self._rows] for values in given]
        return Tokens._make(None if values is None else values.contiguous() for values in (logprobs, *given, entropy))

    def finish(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and the statistics, from the sums over all segments."""
        sums[-1] /= self.num_tokens
        return sums[:3].sum(), sums


def _denominator(name: str, given: Tensor | None, own: int) -> float:
    count = own if given is None else float(given)
    if not own <= count < math.inf:
        raise ValueError(
            f"{name} is {count:g}, but this call alone has {own}. Pass the whole minibatch's count, over all "
            "micro-batches and ranks. Where ranks average their gradients, multiply the loss by their number."
        )
    return count or 1


def loss_stats(sums: Tensor, **per_token: Any) -> LossStats:
    policy, kl, entropy, low, high, masked, approx_kl = sums.detach().unbind()
    return LossStats(
        policy_term=policy,
        kl_term=kl,
        entropy_term=entropy,
        clipped_low=low,
        clipped_high=high,
        masked_segments=masked,
        approx_kl=approx_kl,
        **per_token,
    )
