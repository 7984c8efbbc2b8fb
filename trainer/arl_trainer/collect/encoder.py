"""The sentence encoder with which StraTA tells strategies apart."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from arl_trainer.core.errors import UsageError


@lru_cache(maxsize=1)
def load_encoder(name: str, device: torch.device) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(name, device=str(device))
    except (OSError, ValueError) as error:
        raise UsageError(f"algorithm.encoder is {name}, which cannot be loaded: {str(error).splitlines()[0]}") from None


def embed(name: str, device: torch.device, texts: Sequence[str]) -> np.ndarray:
    distinct = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    vectors = load_encoder(name, device).encode(list(distinct), show_progress_bar=False)
    return np.asarray(vectors)[[distinct[text] for text in texts]]
