"""Sorts runs into groups that differ only by seed, and finds the settings that tell the groups apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arl_trainer.config.presets import PRESETS, preset_values
from arl_trainer.core.formats import NEUTRAL_KEYS
from arl_trainer.reports.logs import RunLog


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Group:
    name: str
    settings: dict[str, Any]
    runs: list[RunLog]  # one for each seed


def seed_of(run: RunLog) -> int:
    return run.settings.get("run.seed", 0)


def group_runs(runs: Sequence[RunLog], notes: list[str]) -> list[Group]:
    """In the order given. A repeat of a seed is no further evidence, so only the longest run of each seed counts."""
    groups: list[Group] = []
    rolls_back = any(run.settings.get("guard.action") == "rollback" for run in runs)
    ignored = NEUTRAL_KEYS if rolls_back else (*NEUTRAL_KEYS, "guard.")  # only a rollback changes what is learned
    for run in runs:
        settings = {key: value for key, value in run.settings.items() if not key.startswith(ignored)}
        settings.pop("run.seed", None)
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := Group(name=_letters(len(groups)), settings=settings, runs=[]))
        group.runs.append(run)
        if len(twins := [one for one in group.runs if seed_of(one) == seed_of(run)]) > 1:
            kept, dropped = sorted(twins, key=lambda one: -len(one.metrics))
            group.runs.remove(dropped)
            notes.append(f"{dropped.path} is left out: it repeats the seed and the settings of {kept.path}.")
        group.runs.sort(key=seed_of)
    return groups


def differing_keys(groups: Sequence[Group]) -> list[str]:
    """The keys whose values differ, but for those that merely follow from each group's preset."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [
        key
        for key in keys
        if any(group.settings.get(key) != groups[0].settings.get(key) for group in groups)
        and not all(_follows_preset(group.settings, key) for group in groups)
    ]


def _follows_preset(settings: dict[str, Any], key: str) -> bool:
    preset, name = str(settings.get("algorithm.preset")), key.removeprefix("algorithm.")
    if name == key or preset not in PRESETS:
        return False
    # One choice can decide another key's default, but must not excuse itself.
    others = {
        other: settings[f"algorithm.{other}"] for other in preset_values(preset) if f"algorithm.{other}" in settings
    }
    others.pop(name, None)
    defaults = preset_values(preset, others)
    return name in defaults and settings.get(key) == ("none" if defaults[name] is None else defaults[name])


def _letters(place: int) -> str:
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)
