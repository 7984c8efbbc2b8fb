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
GROUP, REPLY_TOKENS, PROMPT_TOKENS, LR = 8, 32, 200, 1e-6
# On one thread, CPU time is the time taken, and other load on the machine does not count.
CLOCK = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


@dataclass(frozen=True, kw_only=True)
class Work:
    model: str
    tasks: int
    turns: int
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

    def observations(self, task, episode):
        """A game's opening, then its later observations, from another step for each episode of the group."""
        if not self.warm:
            return [f"Task {task}"]
        opening, later = game(task)
        if self._turns == 1:
            return [self._cut(" ".join([f"{task}.", *later * 10]))]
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
        self.seconds, self.replies, self._began = Counter(), [], CLOCK()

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
            "update s": self.seconds["update"],
            "other s": whole - self.seconds["rollout"] - self.seconds["update"],
            "peak MiB": status_bytes("VmHWM") / 2**20,
            "prompt tokens": sum(len(prompt) for prompt, _ in self.replies),
            "sampled tokens": sum(len(reply) for _, reply in self.replies),
            "distinct replies": len(set(self.replies)),
        }
        print("\n" + json.dumps(row | more), flush=True)
