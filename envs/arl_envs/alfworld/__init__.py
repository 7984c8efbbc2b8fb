"""ALFWorld: household tasks, as text games."""

from arl_envs.alfworld.env import AlfWorld

__all__ = ["AlfWorld"]
