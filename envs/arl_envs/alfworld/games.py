"""Finds ALFWorld's games in the layout of its download."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from arl_envs.errors import SetupError

TASK_TYPES = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
FOLDERS = {"train": "train", "test": "valid_unseen", "valid_seen": "valid_seen", "valid_unseen": "valid_unseen"}
_RELEASE = "json_2.1.1"
_PARTS = ("pddl_domain", "grammar", "pddl_problem")


class Game(NamedTuple):
    path: Path
    task_type: str


def read_game(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"The game {path} cannot be read: {error}. Fetch it again, or remove it.") from None
    if not _is_game(content):
        raise SetupError(f"The game {path} must be a JSON object with {', '.join(_PARTS)}. Fetch it again.")
    return content


def _is_game(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    if not content.get("solvable"):  # it is never played
        return True
    return all(part in content for part in _PARTS)


@cache
def find_games(root: Path, split: str) -> tuple[Game, ...]:
    """The games that the package's loader keeps, sorted by path."""
    if (root / _RELEASE).is_dir():
        root = root / _RELEASE
    folder = root / FOLDERS[split]
    if not folder.is_dir():
        raise SetupError(
            f"ALFWorld's {split} games are not at {folder}. Run `arl data alfworld`, or set env.data to the folder "
            f"that holds {_RELEASE}."
        )
    games = []
    for path in sorted(folder.glob("*/*/game.tw-pddl"), key=str):
        task, _trial, _file = path.parts[-3:]
        task_type = task.partition("-")[0]
        if task_type in TASK_TYPES and "Sliced" not in task and read_game(path).get("solvable"):
            games.append(Game(path, task_type))
    return tuple(games)
