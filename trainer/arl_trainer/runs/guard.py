"""Turns each step's diagnosis into at most one finding, with the action that the user chose."""

from collections.abc import Sequence
from typing import Any

from arl_trainer.config.schema import Config
from arl_trainer.core.formats import Finding
from arl_trainer.runs.diagnosis import CAUSES, History


def judge(
    metrics: Sequence[dict[str, Any]], findings: Sequence[Finding], checkpoints: Sequence[int], config: Config
) -> Finding | None:
    """One spell of trouble gets one warning of each kind."""
    history, settings = _history(metrics, config), config.guard
    if (diagnosis := history.diagnose()) is None:
        return None
    action: str = settings.action
    to_step = None
    if diagnosis.kind == "mastered":
        action = "none"
        stages = {line["step"]: line.get("stage") for line in metrics}
        if metrics[-1].get("stage") in [stages.get(one.step) for one in findings if one.action == "none"]:
            return None
    elif action == "warn":
        warned = {one.kind for one in findings if one.action == "warn" and one.step > history.healthy_step}
        if diagnosis.kind in warned or (warned and diagnosis.kind == "success_drop"):  # which names no new cause
            return None
    elif action == "rollback":
        if rollbacks(findings) < settings.max_rollbacks:
            earlier = [step for step in checkpoints if step < metrics[-1]["step"]]
            to_step = healthy_checkpoint(metrics, earlier, config)
        action = "stop" if to_step is None else action
    cause, advice = CAUSES[diagnosis.kind]
    return Finding(
        step=metrics[-1]["step"],
        kind=diagnosis.kind,
        cause=cause,
        evidence=diagnosis.evidence,
        advice=advice,
        action=action,
        to_step=to_step,
    )


def healthy_checkpoint(metrics: Sequence[dict[str, Any]], checkpoints: Sequence[int], config: Config) -> int | None:
    """A level that rises can put the last healthy step before them all. The oldest was kept as healthy, and serves."""
    healthy = _history(metrics, config).healthy_step
    return max((step for step in checkpoints if step <= healthy), default=min(checkpoints, default=None))


def rollbacks(findings: Sequence[Finding]) -> int:
    return sum(finding.action == "rollback" for finding in findings)


def _history(metrics: Sequence[dict[str, Any]], config: Config) -> History:
    return History(metrics, config.episodes_per_step // config.rollout.tasks)
