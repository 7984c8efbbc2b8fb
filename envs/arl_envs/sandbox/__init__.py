"""Runs a model's code under bubblewrap: no network, no host files, and limits on time, memory, output and processes."""

from arl_envs.sandbox.interpreter import run_python
from arl_envs.sandbox.runner import Limits, Result, Sandbox, SandboxError, receive, shorten, stop

__all__ = ["Limits", "Result", "Sandbox", "SandboxError", "receive", "run_python", "shorten", "stop"]
