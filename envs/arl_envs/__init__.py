"""Text environments with Gymnasium's API. docs/environments.md describes each, and docs/own-environment.md yours."""

from arl_envs.registry import make
from arl_envs.sandbox import run_python

__all__ = ["make", "run_python"]
