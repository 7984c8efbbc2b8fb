"""RAGEN's two-armed bandit, in which the arms' names are the only hint."""

import random
from typing import Any

from arl_envs.errors import require_choice
from arl_envs.game import StepResult, TextGame

_ARMS = {"train": ("Phoenix", "Dragon"), "test": ("Trader", "Librarian")}  # safe, risky
_SAFE_PAYOUT = 0.1
_RISKY_CHANCE = 0.25  # of a payout of 1


class Bandit(TextGame):
    in_process = True
    num_tasks = 2  # the two orders of the arms
    instructions = (
        "Pull one of two arms, to earn as much as you can on average. Each arm pays by its own rule, and what its "
        "name stands for hints at that rule. Answer with the arm's name."
    )

    def __init__(self, split: str = "train") -> None:
        super().__init__()
        require_choice("split", split, _ARMS)
        self._safe, self._risky = _ARMS[split]

    def _begin(self, task: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        self._arms = [self._safe, self._risky] if task == 0 else [self._risky, self._safe]
        rollout_seed = options.get("rollout_seed")
        if rollout_seed is None:
            rollout_seed = self.np_random.integers(2**62)
        self._rng = random.Random(int(rollout_seed))
        prompt = f"The arms are named {self._arms[0]} and {self._arms[1]}. Which do you pull?"
        return prompt, {"state": prompt, "actions": list(self._arms)}

    def step(self, action: str) -> StepResult:
        arms_by_name = {arm.lower(): arm for arm in self._arms}
        arm = arms_by_name.get(action.strip().lower())
        if arm is None:
            payout = 0.0
            text = "There is no such arm."
        else:
            payout = self._pull(arm)
            text = f"{arm} pays {payout:g}."
        return text, payout, True, False, {"state": text, "valid": arm is not None, "success": arm == self._risky}

    def _pull(self, arm: str) -> float:
        if arm == self._safe:
            return _SAFE_PAYOUT
        return 1.0 if self._rng.random() < _RISKY_CHANCE else 0.0

    def expert(self) -> str:
        return self._risky
