"""Small environments that run in the trainer's process. A test sets their behaviour with monkeypatch."""

import gymnasium

from tests.support.runs import train


class Quiz(gymnasium.Env):
    """One turn. Whatever the reply, a task is won if `wins` says so."""

    in_process = True
    num_tasks = 1000

    def __init__(self, size=None, **ignored):
        self.num_tasks = size or self.num_tasks

    def question(self, seed):
        return f"Question {seed}"

    def wins(self, action):
        return self.task % 2 == 0

    def outcome(self, won):
        return float(won), {"success": won}

    def reset(self, *, seed=None, options=None):
        self.task, self.luck = seed, options["rollout_seed"]
        return self.question(seed), {}

    def step(self, action):
        reward, info = self.outcome(self.wins(action))
        return "", reward, True, False, info


class Corridor(gymnasium.Env):
    """Only its first observation states the task."""

    in_process = True

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return f"At the door, say word {seed}.", {}

    def step(self, action):
        self.turn += 1
        return f"Corridor {self.turn}.", float("u" in action), self.turn == 5, False, {}

    def expert(self):
        return "walk"


def train_quiz(model, folder, **changes):
    settings = {"env__name": f"{__name__}:Quiz", "sft__steps": 0, "rollout__max_tokens": 1, "rollout__group_size": 2}
    return train(model, folder, **settings | {"algorithm__preset": "grpo"} | changes)
