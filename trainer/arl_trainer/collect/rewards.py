"""Rewards from elsewhere than the environment: the user's function, a reward model or a judge."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from arl_trainer.algorithms.plugins import Viewer, checked_numbers
from arl_trainer.collect.transcripts import fitted
from arl_trainer.config.sections import RewardConfig
from arl_trainer.core import user_functions
from arl_trainer.core.episodes import Trajectory
from arl_trainer.core.errors import UsageError
from arl_trainer.rollout.chat import Chat

LONGEST = 8192  # tokens of one transcript


@dataclass(frozen=True, slots=True)
class Rewarder:
    """Gives a trajectory the rewards of reward.source. Success stays the environment's."""

    config: RewardConfig
    viewer: Viewer
    dtype: str
    device: torch.device

    def __call__(self, trajectory: Trajectory) -> Trajectory:
        source = self.config.source
        if source == "environment" or trajectory.failed or not trajectory.turns:
            return trajectory
        turns = len(trajectory.turns)
        if user_functions.is_user_function(source):
            result = user_functions.call(source, self.viewer.view(trajectory))
            return _with_rewards(trajectory, checked_numbers(source, result, turns))
        score = reward_model(self.config, self.dtype, self.device)(trajectory)
        if score is None:
            cause = f"Its {turns} turns do not fit in the context of {self.config.model}, even cut short."
            return replace(trajectory, ending="failed", last_observation=cause)
        return _with_rewards(trajectory, score)


class RewardModel:
    """A frozen model that reads an episode's observations and actions, and gives a number from 0 to 1."""

    def __init__(self, config: RewardConfig, dtype: str, device: torch.device) -> None:
        self._config = config
        self._is_judge = config.source == "judge"
        if dtype == "float16":  # some models overflow it, and a reward enters no importance ratio
            dtype = "bfloat16"
        self._tokenizer, model = self._load(dtype)
        self._model = model.to(device).eval()
        self._chat = Chat(self._tokenizer, {"enable_thinking": False}) if self._tokenizer.chat_template else None
        positions = getattr(model.config, "max_position_embeddings", None) or LONGEST
        self._room = min(LONGEST, self._tokenizer.model_max_length or LONGEST, positions)

    @torch.no_grad()
    def __call__(self, trajectory: Trajectory) -> float | None:
        """None if the transcript does not fit."""
        ids = fitted(trajectory, self._encode, self._room)
        if ids is None:
            return None
        inputs = torch.tensor([ids], device=self._model.device)
        log_odds = self._judge(inputs) if self._is_judge else self._classify(inputs)
        return float(log_odds.sigmoid())

    def _load(self, dtype: str) -> tuple[Any, Any]:
        name = self._config.model
        loader: Any = AutoModelForCausalLM if self._is_judge else AutoModelForSequenceClassification
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
            model, report = loader.from_pretrained(name, dtype=dtype, output_loading_info=True, use_kernels=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"reward.model is {name}, which cannot be loaded: {str(error).splitlines()[0]}") from None
        has_too_many_labels = not self._is_judge and model.config.num_labels > 2
        if report["missing_keys"] or has_too_many_labels:
            wanted = "a causal language model" if self._is_judge else "a sequence classifier with one or two labels"
            raise UsageError(f"reward.source is {self._config.source}, but {name} is not {wanted}. Name one that is.")
        if self._is_judge and tokenizer.chat_template is None:
            raise UsageError(f"The judge {name} has no chat template. Choose its instruction-tuned version.")
        return tokenizer, model

    def _classify(self, inputs: Tensor) -> Tensor:
        logits = self._model(inputs).logits[0].float()
        return logits[0] if len(logits) == 1 else logits[1] - logits[0]

    def _judge(self, inputs: Tensor) -> Tensor:
        logits = self._model(inputs, logits_to_keep=1, use_cache=False).logits[0, -1].float()
        yes = logits[self._first_tokens("yes")].logsumexp(0)
        no = logits[self._first_tokens("no")].logsumexp(0)
        return yes - no

    def _encode(self, transcript: str) -> list[int]:
        if self._chat is None:
            return list(self._tokenizer.encode(transcript, split_special_tokens=True, verbose=False))
        if self._is_judge:
            return self._chat.start("You judge an agent's work.", f"{transcript}\n\n{self._config.question}").tolist()
        messages = [{"role": "user", "content": "Complete the task."}, {"role": "assistant", "content": transcript}]
        return self._chat.encode(self._chat.render(messages, generate=False)).tolist()

    def _first_tokens(self, word: str) -> list[int]:
        spellings = (word, word.title())
        return sorted({self._tokenizer.encode(spelling, add_special_tokens=False)[0] for spelling in spellings})


reward_model = lru_cache(maxsize=1)(RewardModel)


def _with_rewards(trajectory: Trajectory, rewards: float | list[float]) -> Trajectory:
    """One number for an episode goes to its last turn."""
    if not isinstance(rewards, list):
        rewards = [0.0] * (len(trajectory.turns) - 1) + [rewards]
    turns = tuple(replace(turn, reward=reward) for turn, reward in zip(trajectory.turns, rewards, strict=True))
    return replace(trajectory, turns=turns)
