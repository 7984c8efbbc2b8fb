"""Sokoban: push every box onto a target."""

from arl_envs.sokoban.env import Sokoban

__all__ = ["Sokoban"]
