"""The episode: the model reasons, runs Python blocks, and ends with a boxed answer."""

import hashlib
import os
import re
from typing import Any

import gymnasium

from arl_envs.errors import SetupError, require, require_integer
from arl_envs.math.grader import shared_grader
from arl_envs.math.problems import last_box, load
from arl_envs.resources import data_path, require_extra
from arl_envs.sandbox import Limits, Result, Sandbox, shorten

_OUTPUT_LENGTH = 512
_PRELUDE = r"""
def final_answer(value):
    print("\\boxed{" + str(value) + "}")
"""


class ToolMath(gymnasium.Env[str, str]):
    stop_pattern = r"```(?:python3?|py)[ \t]*\r?\n([\s\S]*?)```"
    takes_whole_data = True
    call_timeout = 180  # the longest block, and then the grader
    instructions = (
        "Solve the problem step by step. To compute something, write a block that starts with ```python and ends "
        "with ```, and you will see what it prints. Each block runs in a new interpreter. Give your final answer as "
        "\\boxed{answer}, or call final_answer(value) in a block. Every reply needs a block or a final answer."
    )

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        split: str = "train",
        mask_void_turns: bool = False,
        min_level: int = 0,
        timeout: int = 10,
        sandbox: str = "bubblewrap",
    ) -> None:
        require(type(mask_void_turns) is bool, "mask_void_turns", mask_void_turns, "true or false")
        require_integer("min_level", min_level, 0, 100)
        require_integer("timeout", timeout, 1, 60)
        require_extra("math", "latex2sympy2_extended")
        path = data_path("math", data)
        self._problems = [one for one in load(path, split) if split != "train" or one.level >= min_level]
        if not self._problems:
            raise SetupError(f"No training problem in {path} has a level of {min_level} or more. Lower min_level.")
        self.num_tasks, self._mask_void_turns = len(self._problems), mask_void_turns
        self._sandbox = Sandbox(sandbox, Limits(seconds=timeout), hidden=[path])
        self._grader = shared_grader(sandbox)
        self._grader.users.add(self)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        task = int(self.np_random.integers(self.num_tasks)) if seed is None else seed
        self._problem, self._history = self._problems[task % self.num_tasks], hashlib.sha256()
        return self._problem.text, self._info(self._problem.key)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        action = action.encode(errors="replace").decode()
        block = re.search(self.stop_pattern, action)
        observation, answer = "", last_box(action[: block.start()] if block else action)
        if block:
            action = action[: block.end()]
            result = self._sandbox.python(f"{_PRELUDE}exec(compile({block[1]!r}, '<code>', 'exec'))")
            observation, answer = self._describe(result), last_box(result.stdout) or answer
        void = not block and answer is None
        won = bool(answer) and self._grader.equal(self._problem.text, self._problem.answer, answer or "")
        info = self._info(action, observation) | {"valid": not void, "success": won}
        info["masked"] = void and self._mask_void_turns
        return observation, float(won), void or answer is not None, False, info

    def expert(self) -> str:
        """The worked solution if it ends in the answer, or else the answer alone. It does not use the tool."""
        solution, answer = self._problem.solution, self._problem.answer
        if last_box(solution) == answer and not re.search(self.stop_pattern, solution):
            return solution
        return f"The answer is \\boxed{{{answer}}}."

    def close(self) -> None:
        self._grader.release(self)

    def _describe(self, result: Result) -> str:
        if result.timed_out:
            return f"The code was stopped after {self._sandbox.limits.seconds} seconds."
        text = result.stderr.strip().rpartition("\n")[2] or result.stdout.strip()
        silence = f"The code ended with status {result.status}." if result.status else "The code printed nothing."
        return shorten(text, _OUTPUT_LENGTH) or silence

    def _info(self, *turn: str) -> dict[str, Any]:
        self._history.update(ascii(turn).encode())
        info = {"task": self._problem.text, "state": self._history.hexdigest()}
        return info | {"task_type": self._problem.subject} if self._problem.subject else info
