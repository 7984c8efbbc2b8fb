"""Reads WebShop's product files by the original's rules."""

import codecs
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arl_envs.errors import SetupError

_MAX_ASIN_LENGTH = 10
_DEFAULT_PRICE = "$100"


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    options: dict[str, list[str]]
    price: float  # what a buyer pays: one draw, where the tag shows a range
    price_tag: str
    query: str
    category_path: str
    attributes: list[str]
    nouns: list[str] | None  # the title's; None leaves them to the tagger
    instruction: dict[str, Any] | None  # the stem of its synthetic goals: text and attributes
    human_instructions: list[dict[str, Any]]  # each with text, attributes and options

    def document(self) -> str:
        """What a search can find."""
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], options])


def read_products(items: Path, attributes: Path, human: Path | None, nouns: Path | None) -> Iterator[Product]:
    """Join each item with its entries in the other files. Items with a repeated or malformed ASIN are passed over."""
    labels_by_asin = _read_table(attributes)
    human_goals_by_asin = _read_table(human) if human else {}
    nouns_by_asin = _read_table(nouns) if nouns else {}
    seen = set()
    for number, item in enumerate(_read_list(items), 1):
        try:
            asin = item["asin"]
            if asin in seen or asin == "nan" or len(asin) > _MAX_ASIN_LENGTH:
                continue
            seen.add(asin)
            labels = labels_by_asin.get(asin) or {}
            human_goals = human_goals_by_asin.get(asin) or []
            yield _product(item, labels, human_goals, nouns_by_asin.get(asin))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise SetupError(
                f"Product {number} of {items}, or its entry in a file beside it, is not in WebShop's format: {error!r}."
            ) from None


def _product(item: dict[str, Any], labels: dict[str, Any], human_goals: list[Any], nouns: list[str] | None) -> Product:
    bullets = item["small_description"]
    if not isinstance(bullets, list):
        bullets = [bullets or ""]
    prices = _prices(item.get("pricing") or _DEFAULT_PRICE)
    return Product(
        asin=item["asin"],
        title=item["name"],
        description=item["full_description"] or "",
        bullets=bullets,
        options=_options(item["customization_options"] or {}),
        price=random.Random(f"price {item['asin']}").uniform(prices[0], prices[-1]),
        price_tag=" to ".join(f"${price}" for price in prices),
        query=item["query"].strip().lower(),
        category_path=item["product_category"],
        attributes=labels.get("attributes", []),
        nouns=nouns,
        instruction=None if labels.get("instruction") is None else _instruction(labels),
        human_instructions=[_human_instruction(entry) for entry in human_goals if entry["instruction_attributes"]],
    )


def _prices(pricing: str) -> list[float]:
    """One price, or the two ends of a range such as $12.50 - $1,300."""
    amounts = pricing.split("$")[1:3]
    if not amounts:
        raise ValueError(f"the price {pricing!r} has no $")
    return [float(re.sub(r"[^\d.]", "", amount)) for amount in amounts]


def _options(customizations: dict[str, Any]) -> dict[str, list[str]]:
    options = {}
    for name, choices in customizations.items():
        if choices is not None:
            options[name.lower()] = [choice["value"].strip().replace("/", " | ").lower() for choice in choices]
    return options


def _human_instruction(entry: dict[str, Any]) -> dict[str, Any]:
    return _instruction(entry) | {"options": entry["instruction_options"]}


def _instruction(entry: dict[str, Any]) -> dict[str, Any]:
    return {"text": entry["instruction"], "attributes": entry["instruction_attributes"]}


def _read_table(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}. Download it again.") from None
    if not isinstance(table, dict):
        raise SetupError(f"{path} must hold a JSON object with an entry for each ASIN.")
    return table


def _read_list(path: Path) -> Iterator[Any]:
    """A JSON list's objects, one at a time, since the full catalogue is a single list of 5.5 GB."""
    import ijson

    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:  # ijson takes no byte-order mark
            file.seek(0)
        try:
            yield from ijson.items(file, "item")
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise SetupError(f"{path} is not a whole JSON list of products: {cause}. Download it again.") from None
