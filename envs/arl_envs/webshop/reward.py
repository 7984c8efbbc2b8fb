"""The original's reward for a purchase, quirks included, so that scores compare with published ones."""

import functools
from collections.abc import Iterable

from arl_envs.webshop.goals import Goal
from arl_envs.webshop.nouns import title_nouns
from arl_envs.webshop.products import Product

_COLORS = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo
    caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream
    crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather
    indigo ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha
    multicolor mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal
    rust sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise
    violet walnut wheat white wine yellow
"""
COLORS = _COLORS.split()  # the first that occurs wins, even inside a word: "washed blue" is ash
_DROP_LATIN_1 = dict.fromkeys(range(128, 256))
_MIN_SIMILARITY = 85  # out of 100


def score(goal: Goal, product: Product, chosen: Iterable[str]) -> float:
    """From 0 to 1, for buying a product with these option values."""
    return share_met(goal, product, chosen) * type_factor(goal.product, product)


def share_met(goal: Goal, product: Product, chosen: Iterable[str]) -> float:
    """The share of the goal's attributes, options and price cap that the purchase meets."""
    options: set[int] = set()
    for value in chosen:
        options |= options_met(goal, value)
    met = attributes_met(goal, product) + len(options)
    if product.price <= goal.price_cap:
        met += 1
    return met / (len(goal.attributes) + len(goal.options) + 1)


def attributes_met(goal: Goal, product: Product) -> int:
    """How many of the goal's attributes are in the product's text, or are like one of its own."""
    texts = [text.lower() for text in (product.title, product.description, " ".join(product.bullets))]
    met = 0
    for wanted in goal.attributes:
        is_in_text = any(wanted in text for text in texts)
        if is_in_text or any(_alike(attribute, wanted) for attribute in product.attributes):
            met += 1
    return met


def options_met(goal: Goal, value: str) -> frozenset[int]:
    """Which of the goal's options a chosen value satisfies, whatever its own option is called."""
    return frozenset(number for number, wanted in enumerate(goal.options) if _alike(_color(value), _color(wanted)))


def type_factor(wanted: Product, bought: Product) -> float:
    """How far the product is of the kind that was asked for."""
    nouns = title_nouns(wanted)
    shared_nouns = set(nouns) & set(title_nouns(bought))
    overlap = len(shared_nouns) / len(nouns) if nouns else 0.2
    if overlap == 0:
        return 0.0
    if overlap < 0.1:
        return 0.1
    shared_categories = _categories(wanted) & _categories(bought)
    if overlap > 0.2 or wanted.query == bought.query or len(shared_categories) >= 2:
        return 1.0
    return 0.5


def _categories(product: Product) -> set[str]:
    return {name.strip() for name in product.category_path.split("›")}


@functools.lru_cache(4096)
def _color(option: str | tuple[str, str]) -> str:
    """The first color in an option, or else the option as Python prints it.

    In a (name, value) pair, `in` finds only a color that is the whole value.
    """
    return next((color for color in COLORS if color in option), str(option))


@functools.lru_cache(4096)
def _alike(first: str, second: str) -> bool:
    """Compare as thefuzz's token_set_ratio does."""
    from rapidfuzz import fuzz, utils

    first = utils.default_process(first.translate(_DROP_LATIN_1))
    second = utils.default_process(second.translate(_DROP_LATIN_1))
    return round(fuzz.token_set_ratio(first, second)) > _MIN_SIMILARITY
