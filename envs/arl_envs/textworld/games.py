"""Generates TextWorld's games, and keeps them in the cache."""

import random
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from arl_envs.errors import SetupError
from arl_envs.resources import cache_folder
from arl_envs.splits import split_of

_ATTEMPTS = 200


@dataclass(frozen=True, slots=True)
class Series:
    """The games of one split, numbered from 0. With no `shape`, they are of the `tw-simple` challenge."""

    split: str
    shape: tuple[int, int, int] | None  # rooms, objects, quest length

    @property
    def name(self) -> str:
        return "simple" if self.shape is None else "w{}-o{}-q{}".format(*self.shape)

    def build(self, number: int) -> Path:
        """The game's file. The first process to ask for it compiles it, and the others wait."""
        from filelock import FileLock

        folder = cache_folder("textworld") / version("textworld") / self.name / self.split / str(number)
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.is_dir():
                    self._compile(number, folder)
        return folder / "game.z8"

    def _compile(self, number: int, folder: Path) -> None:
        import textworld

        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # what a killed process left
        options = textworld.GameOptions()
        options.path = str(draft / "game.z8")
        textworld.generator.compile_game(self._generate(number), options)
        (draft / "game.ni").unlink()
        draft.rename(folder)

    def _generate(self, number: int) -> Any:
        import textworld.challenges
        from textworld.generator import KnowledgeBase, QuestGenerationError, make_game

        seeds = random.Random(f"{self.split} {number}")
        for _ in range(_ATTEMPTS):
            options = textworld.GameOptions()
            options.seeds = seeds.randrange(2**31)
            if self.shape is None:  # its test games ask for foods that no training game has
                settings = {"rewards": "dense", "goal": "detailed", "test": self.split == "test"}
                return textworld.challenges.CHALLENGES["tw-simple"][1](settings, options)
            options.kb = KnowledgeBase.default()  # or every attempt parses the rules again
            options.nb_rooms, options.nb_objects, length = self.shape
            chaining = options.chaining  # as `tw-make custom --quest-length` sets it
            chaining.min_length = chaining.max_length = chaining.max_depth = length
            chaining.min_depth, chaining.min_breadth, chaining.max_breadth = 1, 1, 5
            try:
                game = make_game(options)
            except QuestGenerationError:
                continue
            # Different seeds alone can repeat a small game.
            if split_of((list(game.walkthrough), sorted(game.entity_names))) == self.split:
                return game
        raise SetupError(
            f"TextWorld found no {self.name} game in {_ATTEMPTS} tries. Give it more rooms or a shorter quest_length."
        )
