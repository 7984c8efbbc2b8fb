"""Sorts whatever metrics a run has logged into the page's charts."""

import re
from collections import defaultdict
from typing import Any

from arl_trainer.core.terminal import printable
from arl_trainer.reports.logs import Metrics, RunLog

SIGNALS = {
    "return_std": "Spread of returns in a group. Falls before success does.",
    "entropy": "Falls as replies turn into a template.",
    "grad_norm": "Before clipping. A run seldom recovers from spikes.",
    "valid": "Turns with a usable action. Drops in format decay.",
    "low_ratio_negative": "Bad turns whose probability has already fallen.",
    "logprob_gap": "Engine against learner. Grows when they drift apart.",
}
_SHARES = {"success", "valid", "context_limit", "well_formed", "cut_off", "mixed_groups", "low_ratio_negative", "mfu"}
_SHARES |= {"clipped", "clipped_first", "tokens_saved"}
POINTS = 200_000  # in all charts together
LINES = 8  # in one chart, which has as many colours
RETRIES = 8  # how many superseded stretches are drawn

Points = list[tuple[int, float | None]]


def is_share(metric: str) -> bool:
    name = re.sub(r"^(train|eval|validation)/(env/.+/)?", "", metric)
    return name in _SHARES or name.startswith(("success/", "pass@"))


def charts_of(run: RunLog) -> list[dict[str, Any]]:
    columns = _columns(run.metrics)
    earlier = [_columns(metrics) for metrics in run.superseded()[-RETRIES:]]
    limit = max(20, POINTS // (len(columns) + (len(SIGNALS) + 2) * len(earlier) or 1))
    families: dict[str, dict[str, str]] = {title: {} for title in (run.score, *SIGNALS)}
    for metric in columns:
        title, label = _family(metric)
        families.setdefault(title, {})[metric] = label
    charts = []
    for title, labels in families.items():
        section = {run.score: "success", "seconds": "time"}.get(title, "signals" if title in SIGNALS else "others")
        metrics = sorted(labels, key=lambda metric: (not metric.startswith("train/"), metric))
        for first in range(0, len(metrics), LINES):
            lines = []
            for metric in metrics[first : first + LINES]:
                tries = [one[metric] for one in earlier if metric in one and section in ("success", "signals")]
                line = {"name": printable(labels[metric]), "earlier": [_packed(points, limit) for points in tries]}
                lines.append(line | _packed(columns[metric], limit))
            chart = {"section": section, "title": printable(title), "hint": SIGNALS.get(title, "")}
            charts.append(chart | {"share": is_share(metrics[0]), "lines": lines})
    return charts


def _columns(metrics: Metrics) -> dict[str, Points]:
    columns = defaultdict(list)
    for step, row in metrics.items():
        for metric, value in row.items():
            if step > 0 or not metric.startswith("time/"):  # cloning would dwarf every step's time
                columns[metric].append((step, value))
    return columns


def _family(metric: str) -> tuple[str, str]:
    """The title of a metric's chart, and the name of its line there."""
    if metric.startswith("time/") and metric != "time/step":
        return "seconds", metric.removeprefix("time/")
    if match := re.fullmatch(r"(train|eval)/env/(.+)/([^/]+)", metric):
        return f"{match[1]}/{match[3]} by environment", match[2]
    if match := re.fullmatch(r"(train|eval)/success/(.+)", metric):
        return f"{match[1]}/success by task type", match[2]
    if match := re.fullmatch(r"(train|eval|validation(?=/success$|/return$))/(.+)", metric):
        return match[2], match[1]
    return metric, ""


def _packed(points: Points, limit: int) -> dict[str, Any]:
    thinned = len(points) > limit
    if thinned:
        points = _extremes(points, -(-3 * len(points) // limit))
    values = [None if value is None else float(f"{value:.5g}") for _, value in points]
    return {"steps": [step for step, _ in points], "values": values, "thinned": thinned}


def _extremes(points: Points, width: int) -> Points:
    """Keep each stretch's lowest and highest value, and a value that was not finite, so that no spike is lost."""
    kept = {points[0], points[-1]}
    for first in range(0, len(points), width):
        stretch = points[first : first + width]
        finite = sorted((value, step) for step, value in stretch if value is not None)
        kept |= {(step, value) for value, step in finite[:1] + finite[-1:]}
        kept |= set([point for point in stretch if point[1] is None][:1])
    return sorted(kept, key=lambda point: point[0])
