"""Rewards from elsewhere than the environment: the user's function, a reward model or a judge."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from arl_trainer.algorithms import plugins
from arl_trainer.collect.transcripts import fitted
from arl_trainer.config.schema import Config
from arl_trainer.config.sections import RewardConfig
from arl_trainer.core import user_functions
from arl_trainer.core.errors import UsageError
from arl_trainer.core.records import Episode
from arl_trainer.rollout.chat import Chat

LONGEST = 8192  # tokens of one transcript


def with_reward(episode: Episode, config: Config, device: torch.device) -> Episode:
    """One number for an episode goes to its last turn. Success stays the environment's."""
    source = config.reward.source
    if source == "environment" or episode.failed or not episode.turns:
        return episode
    result: float | Sequence[float] | None
    if user_functions.is_user_function(source):
        result = plugins.numbers(source, user_functions.call(source, plugins.view(episode, config)), len(episode.turns))
    else:
        result = scorer(config.reward, config.model.dtype, device)(episode)
    if result is None:
        cause = f"Its {len(episode.turns)} turns do not fit in the context of {config.reward.model}, even cut short."
        return replace(episode, ending="failed", last_observation=cause)
    rewards = result if isinstance(result, Sequence) else [0.0] * (len(episode.turns) - 1) + [result]
    turns = tuple(replace(turn, reward=reward) for turn, reward in zip(episode.turns, rewards, strict=True))
    return replace(episode, turns=turns)


class Scorer:
    """A frozen model that reads an episode's observations and actions, and gives a number from 0 to 1."""

    def __init__(self, settings: RewardConfig, dtype: str, device: torch.device) -> None:
        self._settings, self._judges, name = settings, settings.source == "judge", settings.model
        if dtype == "float16":  # some models overflow it, and a reward enters no ratio
            dtype = "bfloat16"
        loader: Any = AutoModelForCausalLM if self._judges else AutoModelForSequenceClassification
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
            model, report = loader.from_pretrained(name, dtype=dtype, output_loading_info=True, use_kernels=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"reward.model is {name}, which cannot be loaded: {str(error).splitlines()[0]}") from None
        if report["missing_keys"] or (not self._judges and model.config.num_labels > 2):
            wanted = "a causal language model" if self._judges else "a sequence classifier with one or two labels"
            raise UsageError(f"reward.source is {settings.source}, but {name} is not {wanted}. Name one that is.")
        if self._judges and self._tokenizer.chat_template is None:
            raise UsageError(f"The judge {name} has no chat template. Choose its instruction-tuned version.")
        self._model = model.to(device).eval()
        self._chat = Chat(self._tokenizer, {"enable_thinking": False}) if self._tokenizer.chat_template else None
        limits = LONGEST, self._tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None)
        self._room = min(filter(None, limits))

    @torch.no_grad()
    def __call__(self, episode: Episode) -> float | None:
        ids = fitted(episode, self._encode, self._room)
        if ids is None:
            return None
        inputs = torch.tensor([ids], device=self._model.device)
        if not self._judges:
            logits = self._model(inputs).logits[0].float()
            return float((logits[0] if len(logits) == 1 else logits[1] - logits[0]).sigmoid())
        logits = self._model(inputs, logits_to_keep=1, use_cache=False).logits[0, -1].float()
        yes, no = (logits[self._first_tokens(word)].logsumexp(0) for word in ("yes", "no"))
        return float((yes - no).sigmoid())

    def _encode(self, transcript: str) -> Sequence[int]:
        if self._chat is None:
            return list(self._tokenizer.encode(transcript, split_special_tokens=True, verbose=False))
        if self._judges:
            return self._chat.start("You judge an agent's work.", f"{transcript}\n\n{self._settings.question}")
        messages = [{"role": "user", "content": "Complete the task."}, {"role": "assistant", "content": transcript}]
        return self._chat.encode(self._chat.render(messages, generate=False))

    def _first_tokens(self, word: str) -> list[int]:
        return sorted({self._tokenizer.encode(one, add_special_tokens=False)[0] for one in (word, word.title())})


scorer = lru_cache(maxsize=1)(Scorer)
