"""The learner: scores a step's packs and updates on them, whatever the backend."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from arl_kernels import LossConfig
from arl_trainer.core.records import Needs, Passes, Samples, Scores, Turn, UpdateStats
from arl_trainer.learner import rounding
from arl_trainer.learner.critic import value_loss, values_of
from arl_trainer.learner.head import OutputLayer, batch_loss, score_batch
from arl_trainer.learner.loss_scale import LossScale
from arl_trainer.learner.network import Network
from arl_trainer.learner.offload import Parked
from arl_trainer.learner.packing import MicroBatch, Minibatch, pack

_MinibatchHead = Callable[[Minibatch, Tensor, MicroBatch, Tensor, OutputLayer], Tensor]


class Learner:
    """Every rank calls each method together."""

    def __init__(self, policy: Network, critic: Network | None = None, *, offload: bool) -> None:
        self.policy, self.critic, self.layout, self.device = policy, critic, policy.layout, policy.device
        self._offload = offload
        self._parked: list[Parked] = []
        self._networks = [network for network in (policy, critic) if network is not None]
        self._loss_scales = {network: LossScale() for network in self._networks if network.dtype == torch.float16}

    def measure(
        self, minibatches: Sequence[Minibatch], needs: Needs, temperature: float, idle: Sequence[Minibatch] = ()
    ) -> Passes:
        """Run the passes that the algorithm needs, on the packs that training will use. `idle` has the other turns."""
        score = partial(self._score, sum(minibatch.num_tokens for minibatch in minibatches), temperature)
        return Passes(
            old_policy=score([*minibatches, *idle], reference=False) if needs.old_policy else None,
            reference=score(minibatches, reference=True) if needs.reference else None,
            values=self._values(minibatches) if needs.values else None,
            idle=score(idle, reference=False) if idle and not needs.old_policy else None,
        )

    def update(
        self, minibatches: Sequence[Minibatch], samples: Samples, loss: LossConfig, *, temperature: float, lr: float
    ) -> UpdateStats:
        """Take one optimizer step for each minibatch, in order."""
        seen = torch.zeros(2, len(samples.advantages), device=self.device)
        totals = torch.zeros(len(minibatches), 2, device=self.device)

        def head(minibatch: Minibatch, total: Tensor, batch: MicroBatch, hidden: Tensor, layer: OutputLayer) -> Tensor:
            share, stats, scores = batch_loss(hidden, layer, batch, minibatch, samples, loss, temperature)
            clipped = (stats.clipped_low + stats.clipped_high) / minibatch.num_tokens
            total += torch.stack([share.detach(), clipped])
            seen[:, batch.places] = torch.stack([scores.logprobs, scores.entropy]).detach()
            return share

        norms = [self._step(self.policy, *pair, head, lr) for pair in zip(minibatches, totals, strict=True)]
        losses, clipped = self._total(totals).T.tolist()
        logprobs, entropy = self._total(seen)
        scores = Scores(logprobs=logprobs, entropy=entropy)
        tokens = sum(minibatch.distinct_tokens for minibatch in minibatches)
        loss_scale = self._loss_scales.get(self.policy)
        return UpdateStats(
            losses=tuple(losses),
            grad_norms=tuple(norms),
            clipped=tuple(clipped),
            tokens=tokens,
            scores=scores,
            loss_scale=None if loss_scale is None else loss_scale.value,
        )

    def update_critic(
        self, minibatches: Sequence[Minibatch], samples: Samples, loss: LossConfig, stats: UpdateStats, *, lr: float
    ) -> UpdateStats:
        """The same for the critic, if there is one. Its figures join the policy's."""
        if self.critic is None:
            return stats
        totals = torch.zeros(len(minibatches), device=self.device)

        def head(minibatch: Minibatch, total: Tensor, batch: MicroBatch, hidden: Tensor, layer: OutputLayer) -> Tensor:
            share = value_loss(hidden, layer, batch, minibatch, samples, loss)
            total += share.detach()
            return share

        norms = [self._step(self.critic, *pair, head, lr) for pair in zip(minibatches, totals, strict=True)]
        return replace(stats, value_losses=tuple(self._total(totals).tolist()), critic_grad_norms=tuple(norms))

    def gap(self, turns: Sequence[Turn], temperature: float) -> float | None:
        """The mean distance from the engine's log-probs of these turns to our own."""
        if not turns:
            return None
        packed = pack(turns, [range(len(turns))], self.layout)
        ours = self._score(packed[0].num_tokens, temperature, packed, reference=False).logprobs
        return (ours - torch.tensor([logprob for turn in turns for logprob in turn.logprobs])).abs().mean().item()

    def noise_clipped(
        self, turns: Sequence[Turn], old: Scores, loss: LossConfig, temperature: float, tokens: int
    ) -> float:
        """The share of turns that rounding alone puts outside the clip band. Call it before the weights change.

        `tokens` is the size of one pass over the step, of which a small part is scored again.
        """
        sample = rounding.pack_sample(turns, old.logprobs, self.layout, tokens)
        with rounding.rounded_anew(self.policy.embedding):
            again = self._score(len(old.logprobs), temperature, [sample], reference=False)
        return rounding.share_outside(turns, old.logprobs, again.logprobs, sample, loss)

    def begin_rl(self) -> None:
        """The policy as it stands becomes the reference, and the critic's start."""
        self.policy.begin_rl()
        if self.critic is not None:
            self.critic.copy_trunk(self.policy)
        for loss_scale in self._loss_scales.values():  # RL's gradients are of another size than cloning's
            loss_scale.reset()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.policy.weights()

    def rest(self) -> None:
        """Make room on the device. Until `wake`, only `weights` may be called."""
        if self._offload:
            self._parked += [Parked(*network.idle()) for network in self._networks]
        torch.cuda.empty_cache()  # vLLM allocates outside torch's cache

    def wake(self) -> None:
        while self._parked:
            self._parked.pop().restore()

    def save(self, folder: Path) -> None:
        for network in self._networks:
            own = self._folder_of(network, folder)
            own.mkdir(exist_ok=True)
            network.save(own)
            if network in self._loss_scales and dist.get_rank() == 0:
                self._loss_scales[network].save(own)

    def load(self, folder: Path) -> None:
        for network in self._networks:
            own = self._folder_of(network, folder)
            network.load(own)
            if network in self._loss_scales:
                self._loss_scales[network].load(own)

    def _folder_of(self, network: Network, checkpoint: Path) -> Path:
        return checkpoint if network is self.policy else checkpoint / "critic"

    def _step(self, network: Network, minibatch: Minibatch, total: Tensor, head: _MinibatchHead, lr: float) -> float:
        """Take one optimizer step, and return the gradient's norm. `head` adds its batches' figures to `total`."""

        def attempt(scale: float) -> float:
            total.zero_()
            return network.train(minibatch.batches, lambda *states: scale * head(minibatch, total, *states), lr, scale)

        loss_scale = self._loss_scales.get(network)
        return attempt(1.0) if loss_scale is None else loss_scale.run(attempt)

    @torch.no_grad()
    def _values(self, minibatches: Sequence[Minibatch]) -> Tensor:
        assert self.critic is not None
        seen = torch.zeros(sum(minibatch.num_tokens for minibatch in minibatches), device=self.device)

        def head(batch: MicroBatch, hidden: Tensor, layer: OutputLayer) -> Tensor:
            seen[batch.places] = values_of(hidden, layer, batch)
            return seen.new_zeros(())

        self.critic.infer([batch for minibatch in minibatches for batch in minibatch.batches], head, reference=False)
        return self._total(seen)

    @torch.no_grad()
    def _score(self, tokens: int, temperature: float, minibatches: Sequence[Minibatch], *, reference: bool) -> Scores:
        seen = torch.zeros(2, tokens, device=self.device)

        def head(batch: MicroBatch, hidden: Tensor, layer: OutputLayer) -> Tensor:
            scores = score_batch(hidden, layer, batch, temperature)
            seen[:, batch.places] = torch.stack([scores.logprobs, scores.entropy])
            return seen.new_zeros(())

        self.policy.infer(
            [batch for minibatch in minibatches for batch in minibatch.batches], head, reference=reference
        )
        logprobs, entropy = self._total(seen)
        return Scores(logprobs=logprobs, entropy=entropy)

    def _total(self, values: Tensor) -> Tensor:
        if not self.policy.reports:
            values.zero_()
        dist.all_reduce(values)
        return values.cpu()
