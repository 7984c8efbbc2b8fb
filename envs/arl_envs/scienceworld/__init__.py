"""ScienceWorld: school science experiments."""

from arl_envs.scienceworld.env import ScienceWorld

__all__ = ["ScienceWorld"]
