"""Runs `arl train` for a small step, which is not measured, and then for the step that is."""

import math
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from arl_envs.game import TextGame
from arl_trainer import cli
from arl_trainer.engines import builtin
from arl_trainer.learner.learner import Learner
from arl_trainer.learner.packing import Layout
from arl_trainer.runs.run import Run
from benchmarks.meters import peak_above
from benchmarks.whole_step.work import GROUP, LR, REPLY_TOKENS, SYSTEM, Meter, Script, Work
from tests.support import megatron_on_cpu
from tests.support.records import built, packed_alone, turn

WORK = Work.from_arguments()
SCRIPT = Script(WORK)
STARTED = Counter()
CONFIG = f"""
run = {{ steps = 3 }}
model = {{ dtype = "{WORK.dtype}" }}
env = {{ name = "__main__:Replay", max_turns = {WORK.turns} }}
learner = {{ lr = {LR}, weight_decay = 0 }}
eval = {{ episodes = 1, split = "train" }}

[rollout]
tasks = {WORK.tasks}
group_size = {GROUP}
max_tokens = {REPLY_TOKENS}
context = "history"
tags = false
system = "{SYSTEM}"

[algorithm]
preset = "grpo"
aggregation = "token-mean"
minibatches = {WORK.updates}
kl_coef = 0
"""


class Replay(TextGame):
    in_process, num_tasks, instructions = True, WORK.tasks, ""

    def __init__(self, split="train"):
        super().__init__()

    def _begin(self, task, options):
        STARTED[task] += 1
        self._episode = STARTED[task] % GROUP
        self._left = SCRIPT.observations(task, self._episode)
        return self._left.pop(0), {}

    def step(self, action):
        if self._left:
            return self._left.pop(0), 0.0, False, False, {}
        return "", SCRIPT.reward(self._episode), True, False, {}


class Watch:
    """Makes every reply run to its full length, and reads the loop's phases."""

    def __init__(self):
        self.meter = Meter()
        self.learner_bytes = []
        self._prompts = {}
        self._wrap(builtin.BuiltinEngine, "submit")
        self._wrap(builtin.BuiltinEngine, "poll")
        self._wrap(Learner, "update")
        self._wrap(Run, "phase")
        self._wrap(Run, "log_step")

    def _wrap(self, owner, name):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: getattr(self, name)(real, *arguments, **options))

    def submit(self, real, engine, request):
        self._prompts[request.key] = tuple(request.prompt.tolist())
        real(engine, replace(request, stop=frozenset()))

    def poll(self, real, engine):
        done = real(engine)
        self.meter.replies += [(self._prompts[key], reply.tokens) for key, reply in done.items()]
        return done

    def update(self, real, *arguments, **options):
        stats = real(*arguments, **options)
        self.meter.updates += sum(0 < norm < math.inf for norm in stats.grad_norms)
        return stats

    @contextmanager
    def phase(self, real, run, name):
        with real(run, name), self.meter.phase(name):
            if name == "update" and "--learner-memory" in sys.argv:
                with peak_above(self.learner_bytes):
                    yield
            else:
                yield

    def log_step(self, real, run, step, parts):
        real(run, step, parts)
        if step == 1:
            SCRIPT.warm = True
            self.meter = Meter()
        elif step == 2:
            self.meter.report(**self._sizes() if self.learner_bytes else {})
            raise SystemExit  # before the evaluation and the checkpoint that end a run

    def _sizes(self):
        turns = [turn(*pair) for pair in self.meter.replies]
        whole = Layout(pack_tokens=2**31, branches=True, replica=0, replicas=1)
        depths = built(packed_alone(turns, whole))[0].positions
        passes = packed_alone(turns, replace(whole, pack_tokens=WORK.settings["learner.pack_tokens"]))
        sizes = {"tokens": len(depths), "pairs": int((depths + 1).sum()), "learner MiB": self.learner_bytes[-1] / 2**20}
        return sizes | {"largest pass": max(len(batch.tokens) for batch in built(passes))}


if __name__ == "__main__":
    if WORK.settings.get("learner.backend") == "megatron":
        megatron_on_cpu.install()
    Watch()
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "step.toml")).write_text(CONFIG)
        settings = {"model.name": WORK.model, "run.dir": Path(folder, "run")} | WORK.settings
        cli.main(
            ["train", str(config), *(text for key, value in settings.items() for text in (f"--{key}", str(value)))]
        )
