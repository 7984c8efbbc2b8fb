"""An expert that knows the goal's product and the reward, and so never has to browse."""

import itertools
import re
from dataclasses import dataclass

from arl_envs.webshop import reward
from arl_envs.webshop.catalogue import Catalogue
from arl_envs.webshop.goals import Goal
from arl_envs.webshop.pages import BACK, BUY, MAX_HITS, NEXT, PAGE_SIZE, PREVIOUS, TABS, Page, option_names
from arl_envs.webshop.products import Product

SUBSTITUTES = 1000  # how many similar products to weigh, where the goal's own cannot win
NOT_OPTIONS = {"", *(label.lower() for label in (BACK, PREVIOUS, BUY, *TABS))}


@dataclass(frozen=True, slots=True)
class Plan:
    """What to search for, which product to open, and which options to choose."""

    query: str
    page_number: int
    asin: str
    choices: dict[str, str]
    score: float

    def action(self, page: Page) -> str:
        """The next step, from any page."""
        if page.product is not None and page.product.asin == self.asin:
            if page.kind != "item":
                return f"click[{PREVIOUS.lower()}]"
            for name, value in self.choices.items():
                if page.chosen.get(name) != value:
                    return f"click[{value}]"
            return f"click[{BUY.lower()}]"
        if page.kind == "results" and self.asin.lower() in page.labels():
            return f"click[{self.asin.lower()}]"
        if page.kind == "results" and page.query == self.query and page.number < self.page_number:
            return f"click[{NEXT.lower()}]"
        return f"search[{self.query}]"


def make_plan(catalogue: Catalogue, goal: Goal) -> Plan:
    """Buy the goal's product. The reward's quirks can deny it a win, which another product may then earn."""
    plan = _plan_for(catalogue, goal, goal.product)
    if plan and plan.score >= 1:
        return plan
    for number in catalogue.search(goal.product.document(), SUBSTITUTES):
        product = catalogue[number]
        if plan and not _may_win(goal, product):
            continue
        substitute = _plan_for(catalogue, goal, product)
        if substitute and substitute.score == 1:
            return substitute
        if plan is None:
            plan = substitute
    if plan is None:
        raise RuntimeError(f"No search finds {goal.product.asin}, or a product like it.")
    return plan


def _may_win(goal: Goal, product: Product) -> bool:
    return product.price <= goal.price_cap and reward.attributes_met(goal, product) == len(goal.attributes)


def _plan_for(catalogue: Catalogue, goal: Goal, product: Product) -> Plan | None:
    """None if no search finds the product."""
    for text in (product.title, product.document()):
        query = " ".join(re.sub(r"[\[\]]", " ", text).lower().split())
        for rank, number in enumerate(catalogue.search(query, MAX_HITS)):
            if catalogue[number].asin == product.asin:
                choices = _best_choices(goal, product)
                score = reward.score(goal, product, choices.values())
                page_number = rank // PAGE_SIZE + 1
                return Plan(query, page_number, product.asin, choices, score)
    return None


def _best_choices(goal: Goal, product: Product) -> dict[str, str]:
    """The values that meet most of the goal's options. Among equals, those that it names come first."""
    named = {option if isinstance(option, str) else option[1] for option in goal.options}
    option_of = option_names(product)
    values = [value for value in option_of if value in named] + [value for value in option_of if value not in named]

    # For each of the product's options: one value for each set of the goal's options that its values can meet.
    candidates: dict[str, dict[frozenset[int], str]] = {}
    for value in filter(_is_clickable, values):
        met = reward.options_met(goal, value)
        if met or value in named:
            value_by_met = candidates.setdefault(option_of[value], {})
            value_by_met.setdefault(met, value)

    combinations = itertools.product(*candidates.values())
    best = max(combinations, key=lambda combination: len(frozenset().union(*combination)))
    return {name: candidates[name][met] for name, met in zip(candidates, best, strict=True)}


def _is_clickable(value: str) -> bool:
    return value not in NOT_OPTIONS and "[" not in value and "\n" not in value
