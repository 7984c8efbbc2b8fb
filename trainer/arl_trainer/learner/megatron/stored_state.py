"""Saves and loads a Megatron network's weights, optimizer and reference, in a form that fits any layout."""

import importlib.util
import warnings
from itertools import chain
from pathlib import Path
from queue import Queue
from typing import Any

from megatron.core import dist_checkpointing, parallel_state

from arl_trainer.core.errors import UsageError
from arl_trainer.core.ranks import Ranks
from arl_trainer.learner.megatron import shifted_state
from arl_trainer.learner.megatron.model import load_weights
from arl_trainer.learner.megatron.optimizer import Optimizer


class StoredState:
    """What a checkpoint holds of one network. Every rank must call its methods together."""

    def __init__(self, policy: Any, reference: Any | None, optimizer: Optimizer, ranks: Ranks) -> None:
        self._policy = policy
        self._reference = reference
        self._optimizer = optimizer
        self._ranks = ranks

    def save(self, folder: Path) -> None:
        _save_without_a_helper_process()
        dist_checkpointing.save(self._state(loading=False), str(folder))
        if self._reference is not None:
            (folder / "reference").mkdir(exist_ok=True)
            reference = self._reference.sharded_state_dict(metadata=_metadata())
            dist_checkpointing.save(reference, str(folder / "reference"))

    def load(self, folder: Path) -> None:
        state = dist_checkpointing.load(self._state(loading=True), str(folder))
        load_weights(self._policy, state["policy"])
        self._repair(state["optimizer"], folder)
        self._optimizer.load_state_dict(state["optimizer"])
        if self._reference is not None:
            wanted = self._reference.sharded_state_dict(metadata=_metadata())
            reference = dist_checkpointing.load(wanted, str(folder / "reference"))
            load_weights(self._reference, reference)

    def _repair(self, state: dict[str, Any], folder: Path) -> None:
        """Check the optimizer's state against the policy, which is already loaded. See shifted_state.py."""
        lost_here = []
        for slots in self._optimizer.buckets(state):
            if not shifted_state.is_consistent(slots):
                lost_here.append(shifted_state.repair(slots))
        lost_entries = list(chain.from_iterable(self._ranks.gather(lost_here)))
        if None in lost_entries:  # a bucket that no shift explains
            raise UsageError(
                f"The optimizer's state in {folder} does not match its weights. If an earlier release saved it with "
                "learner.pp above 1, resume once with the learner.tp and learner.pp of its config.toml, which "
                "repairs it. Otherwise move it away to resume from before it."
            )
        if lost_entries and self._ranks.is_first:
            warnings.warn(
                f"{folder} held optimizer state at the wrong offsets, which is now repaired. Up to {max(lost_entries)} "
                "entries of a rank's bucket were never saved, so their moments start from 0.",
                stacklevel=1,
            )

    def _state(self, *, loading: bool) -> dict[str, Any]:
        policy = self._policy.sharded_state_dict(metadata=_metadata())
        optimizer = self._optimizer.megatron.sharded_state_dict(policy, is_loading=loading, metadata=_metadata())
        return {"policy": policy, "optimizer": optimizer}


def _save_without_a_helper_process() -> None:
    """Megatron-Core 0.16 starts one to hold a queue. The job's SIGTERM would kill it just before the last save."""
    writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if importlib.util.find_spec(writer):
        importlib.import_module(writer)._results_queue = Queue()  # type: ignore[attr-defined]


def _metadata() -> dict[str, Any]:
    """How Megatron shards a checkpoint, so that it loads in any layout."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {
        "distrib_optim_sharding_type": "fully_reshardable",
        # Gathers on one replica's hosts. Otherwise every GPU takes two float32 copies of its layers, which may not fit.
        "distrib_optim_fully_reshardable_mem_efficient": True,
        "dp_cp_group": group,
        "checkpoint_version": 3.1,  # Megatron warns without it, though this format's keys are alike in every version
    }
