"""Multi-turn agentic RL for language models. docs/architecture.md shows how the parts fit."""

from arl_trainer.api import train
from arl_trainer.core.errors import UsageError

__all__ = ["UsageError", "train"]
