"""One shopper's episode."""

import functools
import os
import re
import string
from pathlib import Path
from typing import Any

import gymnasium

from arl_envs.errors import SetupError, require, require_boolean, require_choice, require_integer
from arl_envs.game import StepResult, choose_task
from arl_envs.resources import data_path, require_extra
from arl_envs.webshop import pages
from arl_envs.webshop.catalogue import FILES, NOUNS_FILE, Catalogue, find_files, load
from arl_envs.webshop.expert import Plan, make_plan
from arl_envs.webshop.goals import KINDS, Goal
from arl_envs.webshop.nouns import require_tagger
from arl_envs.webshop.reward import score

TEST_GOALS = 500
SEPARATOR = " [SEP] "
ACTION = re.compile(r"(search|click)\[([^[\n]+)\][^[\n]*$", re.MULTILINE)  # text may follow, but no second [


@functools.cache
def _first_texts(catalogue: Catalogue, kind: str, count: int) -> frozenset[str]:
    return frozenset(catalogue.goal(kind, position).text for position in range(count))


def _load_catalogue(folder: Path, size: str, kind: str) -> Catalogue:
    files = find_files(folder, size, kind)
    if files.title_nouns is None:
        require_tagger(f"{folder} has no {NOUNS_FILE}")  # before a build that can take long
    catalogue = load(files)
    if catalogue.untagged:
        require_tagger(f"{files.title_nouns} lacks {catalogue.untagged:,} of the products")
    return catalogue


class WebShop(gymnasium.Env[str, str]):
    instructions = (
        "You are shopping in an online store. Buy the product that best fits the instruction. Use search[keywords] to "
        "find products, and click[label] to press a button, open a product or choose an option. Choose the options "
        "before you click[buy now], which ends the episode."
    )
    in_process = True

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        split: str = "train",
        catalogue: str = "small",
        goals: str = "synthetic",
        valid_goals: int = 1000,
        reward: str = "score",
        show_instruction: bool = True,
    ) -> None:
        require(split in ("train", "valid", "test"), "split", split, "train, valid or test")
        require_choice("catalogue", catalogue, FILES)
        require_choice("goals", goals, KINDS)
        require_integer("valid_goals", valid_goals, 0, 10**6)
        require_choice("reward", reward, ("score", "success"))
        require_boolean("show_instruction", show_instruction)
        require_extra("webshop", "bm25s", "ijson", "Stemmer", "rapidfuzz")
        self.catalogue = _load_catalogue(data_path("webshop", data), catalogue, goals)

        all_goals = range(self.catalogue.num_goals(goals))
        train_start = TEST_GOALS + valid_goals
        positions_by_split = {
            "test": all_goals[:TEST_GOALS],
            "valid": all_goals[TEST_GOALS:train_start],
            "train": all_goals[train_start:],
        }
        self._positions = positions_by_split[split]
        if not self._positions:
            raise SetupError(
                f"WebShop's {split} split is empty: the {catalogue} catalogue has {len(all_goals):,} {goals} goals, "
                f"of which test takes the first {TEST_GOALS} and valid the next {valid_goals:,}. "
                "Change the option catalogue, goals or valid_goals."
            )
        self.num_tasks = len(self._positions)
        self._texts_of_earlier_splits = _first_texts(self.catalogue, goals, self._positions.start)
        self._goal_kind = goals
        self._pays_only_success = reward == "success"
        self._show_instruction = show_instruction
        self.observation_space = gymnasium.spaces.Text(2**20, charset=string.printable)
        self.action_space = gymnasium.spaces.Text(1024, charset=string.printable)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = choose_task(self, seed, self.num_tasks)
        # Some products list an option twice. The goal after it stands in for one that an earlier split already has.
        for offset in range(self.num_tasks):
            position = self._positions[(task + offset) % self.num_tasks]
            goal = self.catalogue.goal(self._goal_kind, position)
            if goal.text not in self._texts_of_earlier_splits:
                return self.start(goal)
        raise SetupError("Every goal of this WebShop split repeats one of an earlier split. Use more products.")

    def start(self, goal: Goal) -> tuple[str, dict[str, Any]]:
        """Begin an episode with any goal."""
        self.goal = goal
        self._page = pages.Page()
        self._score = 0.0
        self._plan: Plan | None = None
        return self._observe(), self._info()

    def step(self, action: str) -> StepResult:
        page = self._follow(action)
        reward = 0.0
        if page is not None:
            self._page = page
            if page.kind == "done" and page.product:
                self._score = score(self.goal, page.product, page.chosen.values())
                reward = float(self._score == 1) if self._pays_only_success else self._score
        info = self._info() | {"valid": page is not None, "success": self._score == 1, "score": self._score}
        terminated = self._page.kind == "done"
        return self._observe(), reward, terminated, False, info

    def expert(self) -> str:
        if self._plan is None:
            self._plan = make_plan(self.catalogue, self.goal)
        return self._plan.action(self._page)

    def _follow(self, action: str) -> pages.Page | None:
        """The page that an action leads to, or None if it is invalid."""
        match = ACTION.match(action.strip())
        if match is None or self._page.kind == "done":
            return None
        verb = match[1]
        argument = match[2].lower()
        if verb == "search":
            hits = self.catalogue.search(argument, pages.MAX_HITS)
            return pages.results(self.catalogue, argument, hits)
        if argument not in self._page.labels():
            return None
        return pages.click(self.catalogue, self._page, argument)

    def _observe(self) -> str:
        page = self._page
        if page.kind == "done" and page.product:
            return SEPARATOR.join(pages.receipt(page.product.asin, page.chosen, self._score))
        header = []
        if self._show_instruction:
            if page.kind == "search":
                header.append("WebShop")
            header += ["Instruction:", self.goal.text.strip()]
        return SEPARATOR.join(header + page.texts())

    def _info(self) -> dict[str, Any]:
        if self._page.kind == "search":
            actions = ["search[<your query>]"]
        else:
            actions = [f"click[{label}]" for label in self._page.labels()]
        return {"task": self.goal.text, "actions": actions, "state": self._page.key()}
