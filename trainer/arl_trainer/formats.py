"""What the trainer and the commands that read its runs agree on. It imports no torch, so that those start quickly."""

from dataclasses import dataclass

FORMAT_VERSION = 1  # of a run folder

# These leave the metrics of a given step as they are, up to rounding.
NEUTRAL_KEYS = (
    *("run.dir", "run.steps", "run.budget", "run.sinks", "run.timeout_minutes"),
    *("sft.price", "eval.every", "checkpoint."),
    *(f"env.{key}" for key in ("workers", "timeout", "episodes_per_worker")),
    *(f"learner.{key}" for key in ("tp", "pp", "fsdp", "recompute", "offload", "liger", "kernels", "pack_tokens")),
    *(f"rollout.{key}" for key in ("tp", "sleep", "urls", "weights_via", "cache_tokens")),
)
FREE_KEYS = (*NEUTRAL_KEYS, "eval.", "guard.")  # a resumed run may change these


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """A line of guard.jsonl."""

    step: int
    kind: str
    cause: str
    evidence: str
    advice: str
    action: str  # none, warn, stop or rollback
    to_step: int | None = None

    @property
    def is_collapse(self) -> bool:
        return self.kind != "mastered"

    def __str__(self) -> str:
        opening = f"Collapse at step {self.step}" if self.is_collapse else f"Step {self.step}"
        return f"{opening}: {self.cause}\n  Evidence: {self.evidence}\n  What helps: {self.advice}"
