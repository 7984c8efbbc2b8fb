"""Products, their search index and the order of the goals: built once on disk, and mapped by every process."""

import functools
import hashlib
import json
import mmap
import shutil
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from arl_envs.errors import SetupError
from arl_envs.resources import cache_folder
from arl_envs.webshop.goals import KINDS, Goal, count_goals, make_goal, shuffled
from arl_envs.webshop.products import Product, read_products
from arl_envs.webshop.search import Index, build_index

FORMAT = 1  # raise it when a change to products, goals or search alters what is built
FILES = {
    "small": ("items_shuffle_1000.json", "items_ins_v2_1000.json"),
    "full": ("items_shuffle.json", "items_ins_v2.json"),
}
HUMAN_FILE = "items_human_ins.json"
NOUNS_FILE = "title_nouns.json"


class DataFiles(NamedTuple):
    items: Path
    attributes: Path
    human_goals: Path | None  # None unless they are wanted
    title_nouns: Path | None  # None if there is no such file


class Catalogue:
    """The products by number, read from a built folder as they are needed."""

    def __init__(self, folder: Path) -> None:
        with (folder / "products.jsonl").open("rb") as file:
            self._lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
        self.search = Index(folder / "index", self._arrays["asins"]).search
        self.untagged = int(self._arrays["untagged"][0])  # how many titles the file of nouns leaves to the tagger

    def __len__(self) -> int:
        return len(self._arrays["asins"])

    def __getitem__(self, number: int) -> Product:
        offsets = self._arrays["offsets"]
        return Product(**json.loads(self._lines[offsets[number] : offsets[number + 1]]))

    def num_goals(self, kind: str) -> int:
        return len(self._arrays[f"{kind}_order"])

    def goal(self, kind: str, position: int) -> Goal:
        """The goal at this position of the original's shuffled list."""
        goal_number = int(self._arrays[f"{kind}_order"][position])
        first_goals = self._arrays[f"{kind}_starts"]  # the number of each product's first goal
        product_number = int(first_goals.searchsorted(goal_number, side="right")) - 1
        return make_goal(self[product_number], kind, goal_number - int(first_goals[product_number]))


def find_files(folder: Path, size: str, kind: str) -> DataFiles:
    items_name, attributes_name = FILES[size]
    if not folder.is_dir():
        raise SetupError(f"WebShop's data must be the folder that holds {items_name}, but {folder} is a file.")
    nouns_files = [folder / NOUNS_FILE, folder / "recordings" / NOUNS_FILE]
    files = DataFiles(
        items=folder / items_name,
        attributes=folder / attributes_name,
        human_goals=folder / HUMAN_FILE if kind == "human" else None,
        title_nouns=next((path for path in nouns_files if path.is_file()), None),
    )
    for path in files:
        if path and not path.is_file():
            hint = _other_size_hint(folder, size)
            raise SetupError(f"{path} is missing. `arl data webshop` fetches it, or says where it is.{hint}")
    return files


def _other_size_hint(folder: Path, size: str) -> str:
    for other_size, (items_name, _) in FILES.items():
        if other_size != size and (folder / items_name).is_file():
            return f" To use {items_name}, set the option catalogue to {other_size}."
    return ""


def load(files: DataFiles) -> Catalogue:
    """The first process to ask for a catalogue builds it in the cache, and the others wait."""
    stamps = [_stamp(path) if path else None for path in files]
    key = hashlib.sha256(repr((FORMAT, stamps)).encode()).hexdigest()
    folder = cache_folder("webshop") / key[:16]
    if not folder.exists():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build_atomically(files, folder)
    return _open(folder)


_open = functools.cache(Catalogue)


def _stamp(path: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _build_atomically(files: DataFiles, folder: Path) -> None:
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)  # a killed build's
    try:
        _build(files, draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _build(files: DataFiles, folder: Path) -> None:
    folder.mkdir()
    asins = []
    offsets = [0]  # of each product's line
    first_goals = {kind: [0] for kind in KINDS}
    untagged = 0

    def save_products_and_yield_documents() -> Iterator[str]:
        """One pass feeds both the file and the index, so that the products are never all in memory."""
        nonlocal untagged
        with (folder / "products.jsonl").open("wb") as file:
            for product in read_products(*files):
                record = {field.name: getattr(product, field.name) for field in fields(product)}
                line = json.dumps(record).encode() + b"\n"
                file.write(line)
                offsets.append(offsets[-1] + len(line))
                asins.append(product.asin.encode())
                if product.nouns is None:
                    untagged += 1
                for kind, starts in first_goals.items():
                    starts.append(starts[-1] + count_goals(product, kind))
                yield product.document()
        if not asins:
            raise SetupError(f"{files.items} holds no products. Download it again.")

    build_index(save_products_and_yield_documents(), folder / "index")
    np.save(folder / "asins", np.array(asins))
    np.save(folder / "offsets", np.array(offsets))
    np.save(folder / "untagged", np.array([untagged]))
    for kind, starts in first_goals.items():
        np.save(folder / f"{kind}_starts", np.array(starts))
        np.save(folder / f"{kind}_order", np.asarray(shuffled(starts[-1])))
