"""Made-up turns, episodes and steps."""

from dataclasses import replace

import numpy as np
import torch

from arl_trainer.core.episodes import Trajectory, Turn
from arl_trainer.core.ranks import ALONE
from arl_trainer.core.records import LossInputs
from arl_trainer.core.rollouts import Group, RolloutBatch, TrajectoryStore
from arl_trainer.core.shard import Shard
from arl_trainer.core.tokens import ROOT, TokenTree
from arl_trainer.learner.dispatch import PackedStep
from arl_trainer.learner.packing import pack


def turn(prompt=(1,), reply=(2,), tree=None, logprobs=None, **changes):
    tree = tree or TokenTree()
    tokens = tree.add_reply(tree.add(ROOT, list(prompt)), list(reply), logprobs or [0.0] * len(reply), 0)
    fields = {"observation": "", "state": "", "text": "", "action": "", "reward": 0.0}
    fields |= {"well_formed": True, "valid": True, "cut_off": False}
    return Turn(tokens=tokens, **fields | changes)


def prompt_of(turn):
    return tuple(turn.tokens.prompt.tolist())


def reply_of(turn):
    return tuple(turn.tokens.reply.tolist())


def trajectory(*turns, **changes):
    fields = {"task": 0, "success": False, "ending": "terminated", "last_observation": ""}
    return Trajectory(turns=turns, **fields | changes)


def batch_of(*groups, strategies=(), followed=()):
    """Each group is a list of trajectories. All get the same strategies, which are turns."""
    store = TrajectoryStore(ALONE)
    kept = []
    for group in groups:
        written = tuple(store.add(trajectory(strategy)) for strategy in strategies)
        kept.append(Group(tuple(map(store.add, group)), written, followed))
    return RolloutBatch(played=kept, kept=kept, failed=[], store=store)


def shard_of(turns, replica=0, replicas=1, ranks=ALONE, reports=True):
    """One replica's run of the turns."""
    numbers = np.flatnonzero(np.arange(len(turns)) * replicas // len(turns) == replica)
    return Shard(
        turns=[turns[number].tokens for number in numbers],
        numbers=numbers,
        step_reply_lengths=np.array([turn.tokens.reply_length for turn in turns]),
        ranks=ranks,
        hosts=ranks,
        reports=reports,
    )


def whole_shard(batch):
    return shard_of([turn for held in batch.trained.held().values() for turn in held.turns])


def packed_alone(turns, layout):
    return pack(shard_of(turns), np.arange(len(turns)), layout)


def built(minibatch):
    return [one.build() for one in minibatch.packs]


class Step:
    """Turns packed for a learner in any layout, with a way between its shard's arrays and the whole step's."""

    def __init__(self, learner, turns, members=None):
        layout = learner.layout
        self.shard = shard_of(turns, layout.replica, layout.replicas, learner._ranks, learner.policy.reports)
        self.minibatches = [pack(self.shard, np.array(some), layout) for some in members or [range(len(turns))]]
        self.packed = PackedStep(self.shard, self.minibatches)
        self.tokens = self.shard.step_tokens
        turn_of_token = np.arange(len(turns)).repeat(self.shard.step_reply_lengths)
        self._is_own = torch.from_numpy(np.isin(turn_of_token, self.shard.numbers))

    def inputs(self, **whole):
        return LossInputs(**{name: values[self._is_own] for name, values in whole.items()})

    def whole(self, values):
        spread = torch.zeros(self.tokens)
        spread[self._is_own] = values
        return self.shard._sum(spread)

    def whole_scores(self, scores):
        return replace(scores, logprobs=self.whole(scores.logprobs), entropy=self.whole(scores.entropy))
