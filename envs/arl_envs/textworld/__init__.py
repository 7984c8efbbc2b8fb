"""TextWorld: generated text adventures."""

from arl_envs.textworld.env import TextWorld

__all__ = ["TextWorld"]
