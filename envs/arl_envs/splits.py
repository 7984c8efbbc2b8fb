"""Keeps training and test tasks apart."""

import zlib
from typing import Any

import gymnasium

from arl_envs.errors import SetupError

SPLITS = ("train", "test")
WHOLE = "whole"  # the split of data that is all for testing
TEST_SHARE = 5  # one task in five


def split_of(layout: object) -> str:
    """The split of a generated task, from a checksum of its repr. Different seeds alone can repeat a small board."""
    return "test" if zlib.crc32(repr(layout).encode()) % TEST_SHARE == 0 else "train"


class ReservedSeeds(gymnasium.Wrapper[str, str, str, str]):
    """Gives the last fifth of an environment's seeds to the test split, and the rest to training."""

    def __init__(self, env: gymnasium.Env[str, str], split: str) -> None:
        if not isinstance(env, gymnasium.Env):
            raise SetupError(f"{type(env).__name__} must be a subclass of gymnasium.Env.")
        super().__init__(env)
        declared = getattr(env, "num_tasks", None)
        total = 2**31 if declared is None else min(declared, 2**62)
        if total < 2 and split != WHOLE:
            raise SetupError(f"{type(env).__name__}.num_tasks is {total}, but training and testing need one task each.")
        border = total - max(1, total // TEST_SHARE)
        self._seeds = {"train": range(border), "test": range(border, total), WHOLE: range(total)}[split]
        self.num_tasks = None if declared is None else len(self._seeds)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        task = int(self.np_random.integers(len(self._seeds))) if seed is None else seed
        return self.env.reset(seed=self._seeds[task % len(self._seeds)], options=options)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)
