"""What the trainer and the commands that read its runs agree on. It imports no torch, so that those start quickly."""

from dataclasses import dataclass

from arl_trainer.core.errors import UsageError

FORMAT_VERSION = 2  # of a run folder
READABLE_VERSIONS = (1, 2)

# These leave the metrics of a given step as they are, up to rounding.
NEUTRAL_KEYS = (
    *("run.dir", "run.steps", "run.budget", "run.sinks", "run.timeout_minutes", "run.outage_seconds"),
    *("sft.price", "eval.every", "checkpoint."),
    *(f"env.{key}" for key in ("workers", "timeout", "episodes_per_worker")),
    *(f"learner.{key}" for key in ("tp", "pp", "fsdp", "recompute", "offload", "liger", "kernels", "pack_tokens")),
    *(f"rollout.{key}" for key in ("tp", "sleep", "urls", "weights_via", "cache_tokens")),
)
FREE_KEYS = (*NEUTRAL_KEYS, "eval.", "guard.")  # a resumed run may change these


def check_version(file: object, version: object) -> None:
    if version not in READABLE_VERSIONS:
        raise UsageError(f"{file} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")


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
