"""How long a save stalls training, and the host memory of a save and a resume, beside each library's own way.

torchrun --nproc-per-node 2 -m benchmarks.saves SCRATCH_FOLDER
"""

import os
import shutil
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp

from arl_trainer.core import files
from arl_trainer.runs.checkpoints import Checkpoints
from arl_trainer.runs.progress import Silence
from arl_trainer.runs.saver import Saver
from arl_trainer.training.building import build_learner
from benchmarks.meters import peak_above
from tests.support.runs import resolved
from tests.support.tiny import save_tiny_model
from tests.trainer.learner_contract import megatron_ready_ranks

ROUNDS = 4  # the first is left out: it alone writes the reference
MODEL = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 6}
MODEL |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}


class MegatronsOwn:
    """Its one format that loads in any layout, in the mode that needs the least memory."""

    def __init__(self, network):
        from megatron.core import dist_checkpointing, parallel_state

        self.library = dist_checkpointing
        self.network = network
        self.metadata = {
            "distrib_optim_sharding_type": "fully_reshardable",
            "distrib_optim_fully_reshardable_mem_efficient": True,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }

    def state(self, *, loading):
        policy = self.network._policy.sharded_state_dict(metadata=self.metadata)
        optimizer = self.network._optimizer.megatron.sharded_state_dict(policy, loading, metadata=self.metadata)
        reference = self.network._reference.sharded_state_dict("reference.", metadata=self.metadata)
        return {"policy": policy, "optimizer": optimizer, "reference": reference}

    def save(self, folder):
        self.library.save(self.state(loading=False), str(folder))

    def load(self, folder):
        self.library.load(self.state(loading=True), str(folder))


class TorchsOwn:
    def __init__(self, network):
        masters = network._masters
        self.state = {
            "policy": {name: master.detach() for name, master in masters.items()},
            "optimizer": {name: network._optimizer.state[master] for name, master in masters.items()},
            "reference": network._reference,
        }

    def save(self, folder):
        dcp.save(self.state, checkpoint_id=folder)

    def load(self, folder):
        dcp.load(self.state, checkpoint_id=folder)


def all_cpu_seconds():
    """Of this process's threads, and of its children that have ended."""
    spent = os.times()
    return spent.user + spent.system + spent.children_user + spent.children_system


def measure(backend, model, scratch, ranks):
    config, pretrained = resolved(model, learner__backend=backend, model__dtype="bfloat16", algorithm__kl_coef=0.1)
    learner = build_learner(config, pretrained, ranks)
    learner.begin_rl()
    peer = (MegatronsOwn if backend == "megatron" else TorchsOwn)(learner.policy)
    saver = Saver(config, ranks, Silence())
    ours, theirs = (Checkpoints(scratch / backend / name) for name in ("ours", "theirs"))
    for checkpoints in (ours, theirs):
        checkpoints.folder.mkdir(parents=True, exist_ok=True)
    figures = defaultdict(list)

    @contextmanager
    def timed(name, cpu_clock=all_cpu_seconds):
        began = time.perf_counter()
        cpu_began = cpu_clock()
        yield
        figures[f"{name}, in seconds"].append(time.perf_counter() - began)
        figures[f"{name}, in CPU seconds"].append(cpu_clock() - cpu_began)

    for step in range(ROUNDS):
        ranks.agreed(lambda: files.stage(theirs.path(step)))  # noqa: B023
        with peak_above(figures["peer: bytes of a save"]), timed("peer: stall"):
            with timed("peer: stall without checksums"):
                peer.save(files.staging(theirs.path(step)))
            theirs.commit(step, config, {}, {}, ranks)
        with peak_above(figures["ours: bytes of a save"]), timed("ours: until it counts"):
            with timed("ours: stall", time.thread_time):
                saver.save(ours, step, learner.save, {}, hold=True)
            saver.wait()
        with peak_above(figures["peer: bytes of a resume"]):
            peer.load(theirs.path(step))
        with peak_above(figures["ours: bytes of a resume"]):
            learner.load(ours.path(step))

    every_rank = ranks.gather(dict(figures))
    if ranks.is_first:
        parameters = sum(shape.numel() for shape in pretrained.shapes().values())
        print(f"{backend}, {parameters / 1e6:.0f}M parameters, {ranks.size} ranks. The largest rank, in each round:")
        for name in sorted(figures):
            rounds = [max(values) for values in zip(*(one[name] for one in every_rank), strict=True)][1:]
            shown = [f"{value / 2**20:.0f} MiB" if "bytes" in name else f"{value:.2f}" for value in rounds]
            print(f"  {name:46}", *shown, sep="  ")
        shutil.rmtree(scratch / backend)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with megatron_ready_ranks() as world:
        world.agreed(lambda: save_tiny_model(folder / "model", **MODEL))
        for name in ("megatron", "transformers"):
            measure(name, folder / "model", folder, world)
