"""One step's work, as both trainers get it, and the meter that both are read with."""

import json
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import AutoTokenizer

from arl_trainer.rollout.chat import Chat
from benchmarks.meters import reset_peak, status_bytes
from benchmarks.whole_step.household import game

SYSTEM = "You are in a household, with a task to do. On each turn, reply with one action."
TASKS = 4
GROUP = 8
REPLY_TOKENS = 32
PROMPT_TOKENS = 200
LR = 1e-6
FIGURES = ("step s", "rollout s", "learning s", "peak MiB")  # of a report, those that a table shows
# On one thread, CPU time is the time taken, and other load on the machine does not count.
CLOCK = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


@dataclass(frozen=True, kw_only=True)
class Work:
    model: str
    tasks: int
    turns: int
    updates: int = 4
    dtype: str
    settings: dict  # the side's own

    @classmethod
    def from_arguments(cls):
        return cls(**json.loads(sys.argv[1]))


class Script:
    """What each episode is shown, whatever it replies. Until `warm` is set, that is one short turn."""

    def __init__(self, work):
        self.tokenizer = AutoTokenizer.from_pretrained(work.model)
        self.chat = Chat(self.tokenizer, {})
        self.warm = False
        self._turns = work.turns
        self._games = [game(task) for task in range(work.tasks)]
        self._prompts = [self._cut(" ".join([f"{task}.", *later * 10])) for task, (_, later) in enumerate(self._games)]

    def observations(self, task, episode):
        """A game's opening, then its later observations, from another step for each episode of the group."""
        if not self.warm:
            return [f"Task {task}"]
        if self._turns == 1:
            return [self._prompts[task]]
        opening, later = self._games[task]
        return [opening, *(later[(episode + turn) % len(later)] for turn in range(self._turns - 1))]

    def reward(self, episode):
        """None equals its group's mean, so no turn has an advantage of zero."""
        return episode / GROUP

    def _cut(self, text):
        ids = self.tokenizer.encode(text[: 10 * PROMPT_TOKENS], add_special_tokens=False)[:PROMPT_TOKENS]
        while len(self.chat.start(SYSTEM, text := self.tokenizer.decode(ids))) > PROMPT_TOKENS:
            ids.pop()
        return text


class Meter:
    """Covers one step, from its making to `report`."""

    def __init__(self):
        reset_peak()
        self.seconds = Counter()
        self.replies = []
        self.updates = 0
        self._began = CLOCK()
        self._stopped_at = None

    def stop(self):
        """Leave the time until `resume` out of the step. Call it outside any phase."""
        self._stopped_at = CLOCK()

    def resume(self):
        self._began += CLOCK() - self._stopped_at

    @contextmanager
    def phase(self, name):
        began = CLOCK()
        yield
        self.seconds[name] += CLOCK() - began

    def report(self, **more):
        whole = CLOCK() - self._began
        row = {
            "step s": whole,
            "rollout s": self.seconds["rollout"],
            "learning s": whole - self.seconds["rollout"],
            "peak MiB": status_bytes("VmHWM") / 2**20,
            "updates": self.updates,
            "prompt tokens": sum(len(prompt) for prompt, _ in self.replies),
            "sampled tokens": sum(len(reply) for _, reply in self.replies),
            "distinct replies": len(set(self.replies)),
        }
        print("\n" + json.dumps(row | more), flush=True)
