"""Under torchrun: one run after another, each given as a JSON list of flags."""

import json
import sys
from pathlib import Path

from arl_trainer.config.files import load_config
from arl_trainer.launch import job
from arl_trainer.runs.folder import RunFolder
from arl_trainer.runs.run import Run
from arl_trainer.training.components import assembled
from arl_trainer.training.loop import run_training
from tests.support.runs import engine_of
from tests.trainer.learner_contract import megatron_ready_ranks, release

if __name__ == "__main__":
    with megatron_ready_ranks():
        for flags in sys.argv[1:]:
            config, pretrained, ranks = job.checked(load_config("quickstart", json.loads(flags)))
            folder = RunFolder(Path(config.run.dir))
            folder.check(config)
            with (
                job.checked_runner(config, pretrained, ranks) as (runner, held_out),
                engine_of(config, pretrained, ranks) as engine,
                assembled(config, pretrained, ranks, engine, runner, held_out) as parts,
                Run.opened(config, folder, ranks) as run,
            ):
                run_training(run, parts)
                run.finish(parts)
            release({"backend": config.learner.backend})
