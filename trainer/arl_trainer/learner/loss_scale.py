"""Dynamic loss scaling, which keeps float16 gradients from rounding to zero."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from arl_trainer.core.errors import UsageError
from arl_trainer.core.formats import FORMAT_VERSION

INITIAL = 2.0**16
LOWEST = 1.0
HIGHEST = 2.0**24
BACKOFF = 4
GROWTH_INTERVAL = 50  # updates without an overflow, after which the scale doubles
CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_FILE = "loss_scale.json"


class LossScale:
    """Unlike torch's GradScaler, it repeats an update that overflows. Rollouts cost too much to skip their update."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.value = INITIAL
        self._clean_updates = 0

    def run(self, update: Callable[[float], float]) -> float:
        """Call `update` with ever lower scales until the gradient's norm, which it returns, is finite.

        If no scale helps, the fault is not an overflow, and the scale stays as it was.
        """
        scale = self.value
        norm = update(scale)
        while not math.isfinite(norm) and scale > LOWEST:
            scale = max(scale / BACKOFF, LOWEST)
            norm = update(scale)
        if math.isfinite(norm):
            self._adopt(scale)
        return norm

    def save(self, folder: Path) -> None:
        state = {"format_version": FORMAT_VERSION, "scale": self.value, "clean_updates": self._clean_updates}
        (folder / _FILE).write_text(json.dumps(state))

    def load(self, folder: Path) -> None:
        try:
            state = json.loads((folder / _FILE).read_bytes())
            self.value = state["scale"]
            self._clean_updates = state["clean_updates"]
        except (ValueError, KeyError):
            raise UsageError(
                f"{folder / _FILE} is damaged. Move its checkpoint away to resume from before it."
            ) from None

    def _adopt(self, scale: float) -> None:
        """Keep the scale at which an update succeeded, and double it after enough of them in a row."""
        overflowed = scale < self.value
        self.value = scale
        self._clean_updates = 0 if overflowed else self._clean_updates + 1
        if self._clean_updates == GROWTH_INTERVAL:
            self.value = min(2 * scale, HIGHEST)
            self._clean_updates = 0


def unscale_and_clip_factor(norm: float, max_norm: float, loss_scale: float) -> float:
    """What multiplies the scaled gradient before the optimizer steps. `norm` is the unscaled gradient's."""
    clip = max_norm / (norm + CLIP_EPSILON) if norm > max_norm else 1.0
    return clip / loss_scale
