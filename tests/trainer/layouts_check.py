"""Trains one run after another under torchrun, with one vLLM engine, which a process can build only once.

It takes one JSON list of flags for each run.
"""

import json
import sys
from pathlib import Path

from arl_trainer.config.files import load_config
from arl_trainer.launch import job
from arl_trainer.rollout.starts import HeldOut
from arl_trainer.runs.folder import RunFolder
from arl_trainer.runs.run import Run
from arl_trainer.training.components import assembled
from arl_trainer.training.loop import run_training
from tests.support import megatron_on_cpu, vllm_on_cpu
from tests.support.rollouts import runner_for
from tests.support.runs import engine_of
from tests.trainer.learner_contract import release

if __name__ == "__main__":
    megatron_on_cpu.install()
    vllm_on_cpu.install()
    runs = [job.checked(load_config("quickstart", json.loads(flags))) for flags in sys.argv[1:]]
    config, pretrained, ranks = runs[0]
    with ranks.connected(), engine_of(config, pretrained, ranks) as engine, runner_for(config, pretrained) as runner:
        for config, pretrained, ranks in runs:
            folder = RunFolder(Path(config.run.dir))
            folder.check(config)
            with (
                assembled(config, pretrained, ranks, engine, runner, HeldOut()) as parts,
                Run.opened(config, folder, ranks) as run,
            ):
                run_training(run, parts)
                run.finish(parts)
            release({"backend": config.learner.backend})
