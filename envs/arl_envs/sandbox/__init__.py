"""Runs a model's code under bubblewrap: no network, no host files, and limits on time, memory, output and processes."""

from arl_envs.sandbox.interpreter import run_python
from arl_envs.sandbox.limits import Limits
from arl_envs.sandbox.processes import SandboxError, receive, shorten, stop
from arl_envs.sandbox.runner import Result, Sandbox

__all__ = ["Limits", "Result", "Sandbox", "SandboxError", "receive", "run_python", "shorten", "stop"]
