"""What a shopper is asked to buy. Goals are made on demand, since the full catalogue has millions."""

import math
import random
from array import array
from dataclasses import dataclass

from arl_envs.webshop.products import Product

KINDS = ("synthetic", "human")
SHUFFLE_SEED = 233  # the original's, which fixes the splits
NO_CAP = 1_000_000.0
_PRICE_CAPS = range(10, 1000, 10)  # dollars


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    product: Product
    text: str
    attributes: list[str]
    options: list[str] | list[tuple[str, str]]  # a human goal has values, a synthetic one names and values
    price_cap: float


def count_goals(product: Product, kind: str) -> int:
    if kind == "human":
        return len(product.human_instructions)
    if not product.instruction:
        return 0
    return math.prod(len(values) for values in product.options.values())


def shuffled(count: int) -> "array[int]":
    order = array("I", range(count))
    random.Random(SHUFFLE_SEED).shuffle(order)
    return order


def make_goal(product: Product, kind: str, number: int) -> Goal:
    """One of the `count_goals` goals of a product."""
    if kind == "human":
        entry = product.human_instructions[number]
        cap = _price_cap(product, number)
        options = entry["options"]
        text = entry["text"].strip(".")
    else:
        assert product.instruction is not None
        entry = product.instruction
        cap = _price_cap(product, 0)
        options = _combination_of_options(product, number)
        text = entry["text"]
        if options:
            text += " with " + ", and ".join(f"{name}: {value}" for name, value in options)
    if cap != NO_CAP:
        text += f", and price lower than {cap:.2f} dollars"
    return Goal(product=product, text=text, attributes=entry["attributes"], options=options, price_cap=cap)


def _combination_of_options(product: Product, number: int) -> list[tuple[str, str]]:
    """A value for each option, by name. The combinations are numbered so that the last option changes fastest."""
    options: list[tuple[str, str]] = []
    for name, values in sorted(product.options.items(), reverse=True):
        number, choice = divmod(number, len(values))
        options.insert(0, (name, values[choice]))
    return options


def _price_cap(product: Product, number: int) -> float:
    """As in the original: the higher of two draws from the four round prices above the product's."""
    candidates = [float(cap) for cap in _PRICE_CAPS if cap > product.price][:4]
    if len(candidates) < 2:
        return NO_CAP
    rng = random.Random(f"cap {product.asin} {number}")
    return max(rng.sample(candidates, 2))
