"""What a turn loses for its form. Returns, and so the filters and success rates, leave it out."""

from arl_trainer.config.algorithm import AlgorithmConfig
from arl_trainer.core.records import Turn


def penalty(turn: Turn, config: AlgorithmConfig, token_limit: int) -> float:
    buffer = min(config.length_buffer, token_limit)
    excess = max(0, len(turn.reply) - (token_limit - buffer)) / buffer
    return config.format_penalty * (not turn.valid) + config.length_penalty * excess
