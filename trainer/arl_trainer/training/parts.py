"""Builds a run's engine and learner, and passes the device between them."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from arl_trainer.collect.collector import Collector
from arl_trainer.collect.prefetch import Supply
from arl_trainer.config.schema import Config
from arl_trainer.core.ranks import Ranks
from arl_trainer.engines.base import Engine
from arl_trainer.env_pool.pool import EnvPool, Limits
from arl_trainer.learner.learner import Learner
from arl_trainer.learner.network import Network
from arl_trainer.models.pretrained import Pretrained
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.player import Player
from arl_trainer.training.inputs import fingerprints

# On a CPU, environments and generation share the cores, so waiting for a quick call costs nothing.
# It keeps the engine's batches, and so the last bits of its results, the same from run to run.
CPU_PATIENCE = 0.25


@dataclass(frozen=True, kw_only=True)
class Parts:
    collector: Collector
    supply: Supply
    learner: Learner
    pretrained: Pretrained

    @property
    def note(self) -> str | None:
        return self.learner.policy.note

    @cached_property
    def flops_per_token(self) -> float:
        """Of training, in matrix products with weights: 6 for each, or 4 where LoRA leaves them frozen."""
        shapes, config = self.pretrained.shapes(), self.collector.config
        body = sum(shape.numel() for shape in shapes.values() if shape[0] != self.pretrained.config.vocab_size)
        return (4 if config.learner.lora_rank else 6) * body * (1 + config.algorithm.needs_critic)

    def inputs(self) -> dict[str, str]:
        return fingerprints(self.collector.config, self.pretrained, self.collector.player.held_out)

    def give_learner_the_device(self) -> None:
        self.collector.engine.sleep()
        self.learner.wake()

    def publish(self, version: int) -> None:
        self.learner.rest()
        engine = self.collector.engine
        if self.collector.config.sends_adapter:
            send = partial(engine.load_adapter, *self.learner.policy.base_and_adapter(), version=version)
        else:
            send = partial(engine.load_weights, self.learner.weights(), version=version)
        self.collector.ranks.together(send)

    def save(self, folder: Path) -> None:
        """Call `go_on` afterwards, unless the run ends."""
        if self.collector.config.learner.offload:
            self.give_learner_the_device()
        self.learner.save(folder)
        self.supply.save(folder)

    def go_on(self, step: int) -> None:
        if self.collector.config.learner.offload:
            self.publish(step)

    def export(self, folder: Path) -> None:
        if self.collector.ranks.is_first:
            config = self.collector.config
            dtype = "float32" if config.learner.lora_rank else config.model.dtype
            self.pretrained.export(self.learner.weights(), dtype, folder)
        else:
            deque(self.learner.weights(), maxlen=0)  # gathering each tensor is a collective

    def load(self, folder: Path) -> None:
        self.give_learner_the_device()
        self.learner.load(folder)
        self.supply.load(folder)


@contextmanager
def assembled(config: Config, pretrained: Pretrained, ranks: Ranks, player: Player, engine: Engine) -> Iterator[Parts]:
    engine.sleep()  # so that the learner finds the device empty
    player.held_out = ranks.share(player.held_out)  # the ranks must agree, even on an environment that is flaky
    collector = Collector(config=config, ranks=ranks, engine=engine, player=player, model_context=pretrained.context)
    with closing(Supply(collector)) as supply:
        learner = build_learner(config, pretrained, ranks)
        yield Parts(collector=collector, supply=supply, learner=learner, pretrained=pretrained)


@contextmanager
def open_player(config: Config, pretrained: Pretrained, ranks: Ranks) -> Iterator[Player]:
    env = config.env
    limits = Limits(workers=env.workers, timeout=env.timeout, episodes_per_worker=env.episodes_per_worker)
    chat = Chat(pretrained.tokenizer, config.model.template_kwargs, pretrained.stop_ids)
    shares_cores = ranks.device.type == "cpu" and not config.rollout.urls
    with closing(EnvPool(limits, patience=CPU_PATIENCE * shares_cores)) as pool:
        yield Player(config, chat, pool)


@contextmanager
def open_engine(config: Config, pretrained: Pretrained, ranks: Ranks) -> Iterator[Engine]:
    if config.rollout.urls:
        from arl_trainer.engines.servers import ServerEngine

        with closing(ServerEngine(config.for_engine(), pretrained, ranks)) as servers:
            yield servers
    elif config.rollout.engine == "vllm":
        from arl_trainer.engines.vllm import VllmEngine

        engine = VllmEngine(config.for_engine(), pretrained, ranks)
        try:
            yield engine
        except BaseException:
            if ranks.size > 1 or engine.asleep:
                engine.abandon()
            raise
        engine.close()
    else:
        from arl_trainer.engines.builtin import BuiltinEngine

        dtype = getattr(torch, config.model.dtype)
        assert config.rollout.max_context is not None
        yield BuiltinEngine(
            config.model.name, dtype, ranks.device, config.rollout.cache_tokens, config.rollout.max_context
        )


def build_learner(config: Config, pretrained: Pretrained, ranks: Ranks) -> Learner:
    def network(*, critic: bool) -> Network:
        if config.learner.backend == "megatron":
            from arl_trainer.learner.megatron.network import MegatronNetwork

            return MegatronNetwork(config.for_network(), pretrained, ranks, critic=critic)
        from arl_trainer.learner.transformers.network import TransformersNetwork

        return TransformersNetwork(config.for_network(), ranks, critic=critic)

    policy = network(critic=False)
    critic = network(critic=True) if config.algorithm.needs_critic else None
    return Learner(policy, critic, offload=config.learner.offload)
