"""The study's table and plot. `results[setting][preset]` holds each seed's metrics."""

import numpy as np
from matplotlib.figure import Figure

from arl_trainer.core.tables import markdown_table

SIGNALS = {
    "train/success": "success",
    "entropy": "entropy",
    "return_std": "reward spread",
    "grad_norm": "gradient norm",
    "low_ratio_negative": "low-ratio negative turns",
}
HEADINGS = ["Setting", "Preset", "Rate", "Test success, by seed", "Mean", "Halved", "Low-ratio negative", "Episodes"]
LEVEL = 5  # steps


def series(history, name):
    return np.array([line[name] for line in history[1:]], dtype=float)


def halved_at(history):
    """The first step at which success, over the last three, is under half of its best level so far."""
    success = series(history, "train/success")
    for stop in range(LEVEL + 1, len(success) + 1):
        best = np.convolve(success[:stop], np.ones(LEVEL) / LEVEL, "valid").max()
        if success[stop - 3 : stop].mean() < best / 2:
            return stop
    return None


def table(results):
    """One Markdown row for each setting and preset."""
    rows = [HEADINGS]
    for setting, presets in results.items():
        for preset, runs in presets.items():
            rows.append([setting, f"`{preset}`", *_figures(runs)])
    return markdown_table(rows) + "\n"


def _figures(runs):
    learning_rate = runs[0][-1]["lr"]
    successes = [history[-1]["eval/success"] for history in runs]
    halved = sum(halved_at(history) is not None for history in runs)
    low_ratio_share = np.mean([series(history, "low_ratio_negative").mean() for history in runs])
    episodes = np.mean([series(history, "train/episodes").sum() for history in runs])
    return [
        f"{learning_rate:g}",
        ", ".join(f"{success:.0%}" for success in successes),
        f"{np.mean(successes):.0%}",
        f"{halved} of {len(runs)}",
        f"{low_ratio_share:.1%}",
        f"{episodes:,.0f}",
    ]


def plot(results, path):
    """The mean over seeds, with their range as a band."""
    figure = Figure(figsize=(3.1 * len(SIGNALS), 2.9 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), len(SIGNALS), sharex=True, sharey="col", squeeze=False)
    for row, (setting, presets) in zip(grid, results.items(), strict=True):
        for axes, (name, title) in zip(row, SIGNALS.items(), strict=True):
            for preset, runs in presets.items():
                values = np.stack([series(history, name) for history in runs])
                steps = np.arange(1, values.shape[1] + 1)
                axes.plot(steps, values.mean(0), label=preset, linewidth=1.3)
                axes.fill_between(steps, values.min(0), values.max(0), alpha=0.12, linewidth=0)
            axes.set(title=f"{setting}: {title}", yscale="log" if name == "grad_norm" else "linear")
            axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step", fontsize="medium")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=8, frameon=False)
    figure.savefig(path, dpi=90)
