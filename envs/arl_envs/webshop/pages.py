"""The shop's pages as the original's text mode shows them, and where each click leads."""

import json
from dataclasses import dataclass, field, replace

from jinja2.utils import htmlsafe_json_dumps

from arl_envs.webshop.catalogue import Catalogue
from arl_envs.webshop.products import Product

MAX_HITS = 50
PAGE_SIZE = 10
BACK = "Back to Search"
PREVIOUS = "< Prev"
NEXT = "Next >"
BUY = "Buy Now"
TABS = ("Description", "Features", "Reviews")


@dataclass(frozen=True, slots=True)
class Page:
    kind: str = "search"  # or results, item, description, features, reviews, done
    query: str = ""
    hits: tuple[int, ...] = ()  # the catalogue's numbers
    number: int = 1
    listed: tuple[Product, ...] = ()  # the hits on page `number`
    product: Product | None = None
    chosen: dict[str, str] = field(default_factory=dict)

    def key(self) -> str:
        """Equal for two pages from which the same actions have the same results."""
        asin = self.product.asin if self.product else None
        return json.dumps([self.kind, self.query, self.number, asin, sorted(self.chosen.items())])

    def labels(self) -> list[str]:
        """What can be clicked."""
        if self.kind in ("search", "done"):
            return []
        labels = self._buttons()
        if self.product is None:
            labels += [product.asin for product in self.listed]
        elif self.kind == "item":
            labels += [*TABS, BUY, *option_names(self.product)]
        return list(dict.fromkeys(label.lower() for label in labels))

    def texts(self) -> list[str]:
        """The strings below the instruction."""
        if self.kind == "search":
            return ["Search"]
        header = self._buttons()
        if self.product is None:
            header.insert(1, f"Page {self.number} (Total results: {len(self.hits)})")
        return header + [text.strip() for text in self._body() if _is_shown(text)]

    def _body(self) -> list[str]:
        product = self.product
        body = []
        if product is None:
            for hit in self.listed:
                body += [hit.asin, hit.title, hit.price_tag]
        elif self.kind == "item":
            for name, values in product.options.items():
                body += [name, *values]
            body += [product.title, f"Price: {product.price_tag}", "Rating: N.A.", *TABS, BUY]
        elif self.kind == "features":
            body = [f" {bullet}" for bullet in product.bullets]  # so an empty bullet still takes a place
        elif self.kind == "description":
            body = [product.description]
        return body

    def _buttons(self) -> list[str]:
        if self.product is not None:
            return [BACK, PREVIOUS]
        return [BACK, PREVIOUS, NEXT] if self.number > 1 else [BACK, NEXT]


def _is_shown(text: str) -> bool:
    """HTML has no text node for an empty string, and the original skips blank ones that hold a line break."""
    is_blank = not text.strip(" \t\n\f\r")
    if is_blank:
        return text != "" and "\n" not in text
    return True


def option_names(product: Product) -> dict[str, str]:
    """The option that a click on each value sets. Where two options share a value, the later one takes it."""
    return {value: name for name, values in product.options.items() for value in values}


def results(catalogue: Catalogue, query: str, hits: tuple[int, ...], number: int = 1) -> Page:
    """One page of a search's results, counted from 1."""
    start = (number - 1) * PAGE_SIZE
    listed = tuple(catalogue[hit] for hit in hits[start : start + PAGE_SIZE])
    return Page("results", query, hits, number, listed)


def click(catalogue: Catalogue, page: Page, label: str) -> Page:
    """Follow one of `page.labels()`."""
    if label == BACK.lower():
        return Page()
    if page.product is None:
        if label == NEXT.lower():
            return results(catalogue, page.query, page.hits, page.number + 1)
        if label == PREVIOUS.lower():
            return results(catalogue, page.query, page.hits, page.number - 1)
        product = next(hit for hit in page.listed if hit.asin.lower() == label)
        return replace(page, kind="item", product=product)
    if label == PREVIOUS.lower():
        if page.kind == "item":
            return replace(page, kind="results", product=None, chosen={})
        return replace(page, kind="item")
    if label == BUY.lower():
        return replace(page, kind="done")
    if label.capitalize() in TABS:
        return replace(page, kind=label)
    option = option_names(page.product)[label]
    return replace(page, chosen=page.chosen | {option: label})


def receipt(asin: str, chosen: dict[str, str], score: float) -> list[str]:
    """The last page. Its empty fields and its spelling are the original's."""
    options = str(htmlsafe_json_dumps(chosen, sort_keys=True))
    texts = ["Thank you for shopping with us!", "Your code:", "None", "(Paste it in your MTurk interface.)"]
    texts += ["Purchased", "asin", asin, "options", options]
    texts += ["attrs", "None", "category", "None", "query", "None", "product category", "None"]
    texts += ["Target", "asin", "options", "attrs", "price upper", "instuction text", "category", "product category"]
    texts += ["query", "Goal", "None"]
    texts += ["Reward", "Your score (min 0.0, max 1.0)", str(score), "Reward Details", "None"]
    return texts
