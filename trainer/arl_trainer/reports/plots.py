"""Each seed's curve and each group's mean, against steps and against episodes played."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from arl_trainer.reports.charts import is_share
from arl_trainer.reports.comparison import one_line
from arl_trainer.reports.groups import Group, differing_keys
from arl_trainer.reports.logs import RunLog, spelled

COLOURS = ("#3b62e3", "#ee8420", "#14a38f", "#a45ce0", "#e0559b", "#2fa9dc", "#97a320", "#8a7f78")
DASHES = ("-", "--", "-.", ":")
MOST_MARKED_POINTS = 40  # a longer curve has no markers

Curve = tuple[Sequence[float], Sequence[float]]  # its x and its y values


def comparison_figure(groups: Sequence[Group], metric: str, step: int | None) -> Figure:
    keys = differing_keys(groups)
    labels = [_label(group, keys) for group in groups]
    legend_lines = sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(10, 3.8 + 0.22 * legend_lines), layout="constrained")
    by_step, by_episodes = figure.subplots(1, 2, sharey=True)
    for index, (group, label) in enumerate(zip(groups, labels, strict=True)):
        _draw(by_step, [_against_steps(run, metric) for run in group.runs], index, label)
        _draw(by_episodes, [_against_episodes(run, metric) for run in group.runs], index)
    if step is not None:
        by_step.axvline(step, color="#626b7f", linewidth=0.8, linestyle=":")
    by_step.set_ylabel(one_line(metric), parse_math=False)
    by_step.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    by_episodes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_share(metric):
        by_step.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, name in ((by_step, "step"), (by_episodes, "training episodes played")):
        axes.set_xlabel(name)
        axes.grid(axis="y", color="#e3e6ec")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    for text in figure.legend(loc="outside upper left", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def encoded(figure: Figure, file_format: str) -> bytes:
    """The figure as the content of a file."""
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table has the setting in full
        figure.savefig(content, format=file_format, dpi=150)
    return content.getvalue()


def _label(group: Group, keys: Sequence[str]) -> str:
    settings = ", ".join(f"{key} = {spelled(group.settings.get(key))}" for key in keys)
    seeds = "1 seed" if len(group.runs) == 1 else f"mean of {len(group.runs)} seeds"
    return textwrap.fill(one_line(f"{group.name} ({seeds})  {settings}"), 110, max_lines=3)


def _against_steps(run: RunLog, metric: str) -> Curve:
    curve = run.curve(metric)
    return list(curve), list(curve.values())


def _against_episodes(run: RunLog, metric: str) -> Curve:
    curve = run.curve(metric)
    played = run.episodes_played()
    return [played[step] for step in curve], list(curve.values())


def _draw(axes: Axes, curves: Sequence[Curve], group_index: int, label: str = "") -> None:
    """One group: a thin line for each seed, and a thick one for their mean."""
    colour = COLOURS[group_index % len(COLOURS)]
    dashes = DASHES[group_index // len(COLOURS) % len(DASHES)]
    for xs, ys in curves:
        marker = "." if len(xs) <= MOST_MARKED_POINTS else ""
        axes.plot(xs, ys, color=colour, linewidth=0.9, alpha=0.4, marker=marker, markersize=4)
    # Only where every seed has data, or the mean would jump where one ends.
    start = max(xs[0] for xs, _ in curves)
    end = min(xs[-1] for xs, _ in curves)
    grid = np.unique(np.concatenate([xs for xs, _ in curves]))
    grid = grid[(grid >= start) & (grid <= end)]
    mean = np.mean([np.interp(grid, xs, ys) for xs, ys in curves], axis=0)
    axes.plot(grid, mean, color=colour, linewidth=2.2, linestyle=dashes, label=label)
