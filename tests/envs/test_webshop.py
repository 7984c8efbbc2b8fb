"""WebShop against recordings of the original, and on a small shop of our own."""

import gc
import importlib.machinery
import itertools
import json
import os
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest

import arl_envs
from arl_envs.errors import SetupError
from arl_envs.webshop import catalogue, nouns, reward, search
from arl_envs.webshop.goals import NO_CAP, Goal
from tests.support.cases import FOLDERS, cases, needs_data

DATA = FOLDERS["ARL_TEST_DATA"] / "webshop"


@pytest.fixture(autouse=True, scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARL_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def sample(home):
    env = arl_envs.make("webshop", data=DATA, split="test")
    listed = list(map(env.catalogue.__getitem__, range(len(env.catalogue))))
    return SimpleNamespace(env=env, listed=listed, by_asin={product.asin: product for product in listed})


def recorded(name):
    text = (DATA / "recordings" / name).read_text(encoding="utf-8")
    return json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.split("\n") if line]


def recorded_goal(sample, goal):
    options = goal["goal_options"]
    return Goal(
        product=sample.by_asin[goal["asin"]],
        text=goal["instruction_text"],
        attributes=goal["attributes"],
        options=list(options.items()) if isinstance(options, dict) else options,
        price_cap=goal["price_upper"],
    )


def play(env, *actions):
    return [env.step(action) for action in actions][-1]


def follow_expert(env):
    for _ in range(15):
        *_, done, _, info = env.step(env.expert())
        assert info["valid"]
        if done:
            return info
    raise AssertionError(f"no purchase for {env.goal.text!r}")


@pytest.mark.conformance
@needs_data
def test_every_recorded_reward(sample):
    purchases = recorded("purchases.jsonl")
    assert purchases
    for row in purchases:
        goal = recorded_goal(sample, row["goal"])
        bought = replace(sample.by_asin[row["asin"]], price=row["price"])
        assert reward.type_factor(goal.product, bought) == row["parts"]["r_type"], row
        assert reward.score(goal, bought, row["options"].values()) == pytest.approx(row["reward"], abs=1e-9), row
    assert recorded("colors.json") == reward.COLORS


@pytest.mark.conformance
@needs_data
def test_recorded_searches(sample):
    rows = recorded("searches.jsonl")
    found = [[sample.listed[hit].asin for hit in sample.env.catalogue.search(row["query"], 50)] for row in rows]
    pairs = list(zip(found, rows, strict=True))
    assert sum(hits[:1] == row["top"][:1] for hits, row in pairs) >= 0.98 * len(rows) > 0
    assert sum(len(hits) == row["total"] for hits, row in pairs) >= 0.98 * len(rows)
    assert sum(hits[:10] == row["top"] for hits, row in pairs) >= 0.9 * len(rows)  # needs Lucene's rounded lengths


@pytest.mark.conformance
@pytest.mark.parametrize("episode", cases("ARL_TEST_DATA", "webshop/recordings/episodes.jsonl"))
@needs_data
def test_recorded_episode(sample, episode, monkeypatch):
    """Ranking has its own test. Here the hits come in the recorded order, and pages must match to the letter."""
    env = sample.env
    prices = recorded("prices.json")
    steps = episode["steps"]
    numbers = {product.asin.lower(): number for number, product in enumerate(sample.listed)}
    ours = env.catalogue.search

    def as_recorded(query, limit):
        onward = itertools.takewhile(lambda later: later is step or "search[" not in later["action"], steps[turn:])
        seen = [numbers[label] for later in onward for label in later["clickables"] if label in numbers]
        hits = ours(query, limit)
        return tuple(dict.fromkeys([*seen, *hits]))[: len(hits)]

    monkeypatch.setattr(env.catalogue, "search", as_recorded)
    priced = [replace(product, price=prices[product.asin]) for product in sample.listed]
    monkeypatch.setattr(catalogue.Catalogue, "__getitem__", lambda self, number: priced[number])
    assert env.start(recorded_goal(sample, episode["goal"]))[0] == episode["observation"]
    for turn, step in enumerate(steps):  # noqa: B007
        observation, paid, done, _, info = env.step(step["action"])
        assert (observation, done) == (step["observation"], step["done"])
        assert paid == pytest.approx(step["reward"], abs=1e-9)
        clicks = [f"click[{label}]" for label in step["clickables"]]
        assert info["actions"] == (["search[<your query>]"] if step["has_search_bar"] else clicks)


@pytest.mark.conformance
@needs_data
def test_recorded_goals_and_prices(sample):
    order = recorded("goal_order.json")
    shop = sample.env.catalogue
    assert shop.num_goals("synthetic") == order["count"]
    for position, wanted in enumerate(order["first"]):
        goal = shop.goal("synthetic", position)
        assert {"asin": goal.product.asin, "goal_options": dict(goal.options)} == wanted

    def uncapped(goal):
        return replace(goal, text=goal.text.split(", and price lower than")[0], price_cap=0)

    for episode in recorded("episodes.jsonl"):
        assert uncapped(shop.goal("synthetic", episode["goal_index"])) == uncapped(
            recorded_goal(sample, episode["goal"])
        )
    human = arl_envs.make("webshop", data=DATA, split="test", goals="human").catalogue
    texts = {uncapped(human.goal("human", position)).text for position in range(human.num_goals("human"))}
    rows = [row for row in recorded("purchases.jsonl") if row["goal_kind"] == "human"]
    assert {uncapped(recorded_goal(sample, row["goal"])).text for row in rows} <= texts
    for asin, price in recorded("prices.json").items():
        product = sample.by_asin[asin]
        ends = [float(end[1:]) for end in product.price_tag.split(" to ")]
        assert min(ends) <= price <= max(ends)
        assert min(ends) <= product.price <= max(ends)


def can_be_won(goal, listed):
    """Tries every product with every choice of options."""
    return any(
        reward.score(goal, product, chosen) == 1
        for product in listed
        if product.price <= goal.price_cap and reward.attributes_met(goal, product) == len(goal.attributes)
        for chosen in itertools.product(*filter(None, product.options.values()))
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("split", "goals"),
    [("test", "synthetic"), ("test", "human"), pytest.param("train", "synthetic", marks=pytest.mark.slow)],
)
@needs_data
def test_the_expert_wins_every_goal_that_can_be_won(sample, split, goals):
    env = arl_envs.make("webshop", data=DATA, split=split, goals=goals, valid_goals=0)
    wins = 0
    for task in range(env.num_tasks):
        env.reset(seed=task)
        won = follow_expert(env)["success"]
        if won:
            wins += 1
        assert won or not can_be_won(env.goal, sample.listed), env.goal.text
    print(f"won {wins} of {env.num_tasks}")
    assert wins > env.num_tasks / 2


@needs_data
def test_the_expert_recovers_from_any_page_and_states_repeat(sample):
    env = sample.env
    twin = arl_envs.make("webshop", data=DATA, split="test")
    rng = random.Random(0)
    for task in range(30):
        env.reset(seed=task)
        direct = follow_expert(env)
        _, info = env.reset(seed=task)
        twin.reset(seed=task, options={"rollout_seed": task})
        pages = {}
        for _ in range(rng.randrange(12)):
            clicks = [action for action in info["actions"] if action != "click[buy now]"]
            experts_action = env.expert().replace("buy now", "features")
            action = rng.choice(clicks + [experts_action] * 4)
            observation, *_, info = result = env.step(action)
            assert twin.step(action) == result
            assert pages.setdefault(info["state"], observation) == observation
        assert follow_expert(env)["score"] >= direct["score"]


@needs_data
@pytest.mark.heavy
def test_the_splits_share_no_goal(sample):
    texts = []
    sizes = []
    for split in ("test", "valid", "train"):
        env = arl_envs.make("webshop", data=DATA, split=split)
        texts.append({env.reset(seed=task)[1]["task"] for task in range(env.num_tasks)})
        sizes.append(env.num_tasks)
        assert env.reset(seed=env.num_tasks + 3) == env.reset(seed=3)
    assert sizes == [500, 1000, env.catalogue.num_goals("synthetic") - 1500]
    assert all(first.isdisjoint(second) for first, second in itertools.combinations(texts, 2))
    assert arl_envs.make("webshop", data=DATA, valid_goals=0).num_tasks == sizes[1] + sizes[2]


@needs_data
@pytest.mark.slow
def test_memory_and_open_files_are_level_after_500_resets(sample):
    def run():
        for task in range(250):
            env = arl_envs.make("webshop", data=DATA, split="test") if task % 50 == 0 else sample.env
            play(env, f"search[{env.reset(seed=task)[1]['task']}]")
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(os.listdir("/proc/self/fd"))

    tracemalloc.start()
    try:
        before, after = run(), run()
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 50_000
    assert after[1] == before[1]


@pytest.mark.slow
@needs_data
def test_spacy_finds_the_recorded_nouns(sample):
    pytest.importorskip(nouns.MODEL)
    assert {product.asin: nouns.tag(product.title) for product in sample.listed} == recorded("title_nouns.json")


def item(asin, name, pricing, **options):
    return {
        "asin": asin,
        "name": name,
        "full_description": "",
        "small_description": "Made of steel",
        "pricing": pricing,
        "customization_options": {
            key: found and [{"value": value} for value in found] for key, found in options.items()
        },
        "query": " Mugs ",
        "product_category": "Home › Kitchen",
    }


ITEMS = [
    item("A1", "Travel Mug", "$12.50", Color=[" Red "], Size=["S/M"], Style=None),
    item("A1", "Repeated Mug", "$1"),
    item("nan", "Unnamed Mug", "$1"),
    item("A1234567890", "Long Mug", "$1"),
    item("A2", "Golden Mug", "$1,200.00 - $1,300.00"),
]


@pytest.fixture
def shop(tmp_path):
    labels = {"attributes": ["leak proof"], "instruction": "Find me mugs", "instruction_attributes": ["leak proof"]}
    files = {
        "items_shuffle_1000.json": ITEMS,
        "items_ins_v2_1000.json": {"A1": labels},
        "title_nouns.json": {"A1": ["travel", "mug"], "A2": ["mug"]},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content, indent=1))
    return tmp_path


def start(folder, **options):
    env = arl_envs.make("webshop", data=folder, split="test", **options)
    env.reset(seed=0)
    return env


def test_products_are_read_by_the_originals_rules(shop):
    env = start(shop, show_instruction=False)
    assert env.goal.text.startswith("Find me mugs with color: red, and size: s | m, and price lower than ")
    assert env.goal.price_cap in (30, 40, 50)
    assert play(env, "search[MUGS]")[0] == (
        "Back to Search [SEP] Page 1 (Total results: 2) [SEP] Next > [SEP] A2 [SEP] Golden Mug [SEP] "
        "$1200.0 to $1300.0 [SEP] A1 [SEP] Travel Mug [SEP] $12.5"
    )
    assert play(env, "click[A1]", "click[Features]")[0] == "Back to Search [SEP] < Prev [SEP] Made of steel"


def test_a_dear_product_has_no_price_cap(shop):
    labels = {"instruction": "Find me gold", "instruction_attributes": ["golden"]}
    (shop / "items_ins_v2_1000.json").write_text(json.dumps({"A2": labels}))
    goal = start(shop).goal
    assert (goal.text, goal.price_cap) == ("Find me gold", NO_CAP)


@pytest.mark.parametrize(("kind", "partial"), [("score", 0.75), ("success", 0.0)])
def test_the_reward_option(shop, kind, partial):
    env = start(shop, reward=kind)
    _, paid, done, _, info = play(env, "search[mug]", "click[a1]", "click[red]", "click[buy now]")
    assert (paid, done, info["score"], info["success"]) == (partial, True, 0.75, False)
    env.reset(seed=0)
    _, paid, done, _, info = play(env, "search[mug]", "click[a1]", "click[red]", "click[s | m]", "click[buy now]")
    assert (paid, done, info["score"], info["success"]) == (1, True, 1, True)
    assert env.step("click[buy now]")[1:3] == (0, True)  # a purchase pays once


def test_options_are_in_the_state_and_last_until_the_results(shop):
    env = start(shop)
    bare = play(env, "search[mug]", "click[a1]")
    chosen = play(env, "click[red]")
    assert bare[0] == chosen[0]
    assert bare[4]["state"] != chosen[4]["state"]
    assert play(env, "click[reviews]", "click[< prev]") == chosen
    assert play(env, "click[< prev]", "click[a1]") == bare


def test_any_text_is_safe(shop):
    env = start(shop)
    page = play(env, "search[mug]")
    for action in [
        "",
        "\0",
        "\ud800",
        "search[]",
        "click[\ud800]",
        "click[search]",
        "search[a] click[a1]",
        "[" * 10**5,
    ]:
        assert env.step(action) == (*page[:4], page[4] | {"valid": False})
    for query in ["\0", "\ud800", "the", "<r>", "ab" * 10**5]:
        observation, *_, info = env.step(f"search[{query}]")
        assert "Total results: 0" in observation
        info["state"].encode()


def test_words_are_split_and_stemmed_as_by_lucene():
    text = "The MEN'S 3.5mm, 1,000 a.b don't t-shirts US assembly technology"
    assert " ".join(search.terms(text)) == "men 3.5mm 1,000 a.b don't t shirt us assembl technolog"


def test_the_full_catalogue_is_streamed_from_its_own_files(shop):
    more = [item(f"B{number}", f"Café Mug {number}", "") for number in range(50)]
    text = json.dumps(ITEMS + more, indent=1, ensure_ascii=False)
    (shop / "items_shuffle.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (shop / "items_ins_v2_1000.json").rename(shop / "items_ins_v2.json")
    (shop / "title_nouns.json").write_text(json.dumps({entry["asin"]: ["mug"] for entry in ITEMS + more}))
    env = start(shop, catalogue="full")
    assert [env.catalogue[number].title for number in range(2, 52)] == [entry["name"] for entry in more]
    assert follow_expert(env)["success"]
    with pytest.raises(SetupError, match="set the option catalogue to full"):
        start(shop)


def test_the_index_is_built_once_and_again_when_the_data_changes(shop, monkeypatch):
    builds = []
    build = catalogue.build_index
    monkeypatch.setattr(catalogue, "build_index", lambda *args: builds.append(build(*args)))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start, [shop] * 3))
    assert start(shop).catalogue is start(shop).catalogue
    assert len(builds) == 1
    (shop / "items_shuffle_1000.json").write_text(json.dumps(ITEMS[:1]))
    assert len(start(shop).catalogue) == 1


@pytest.mark.parametrize(("table", "cause"), [(None, "has no title_nouns.json"), ({"A1": ["mug"]}, "lacks 1 of")])
def test_missing_nouns_need_the_tagger(shop, table, cause, monkeypatch, request):
    (shop / "title_nouns.json").unlink()
    if table:
        (shop / "title_nouns.json").write_text(json.dumps(table))
    monkeypatch.setitem(sys.modules, nouns.MODEL, None)
    with pytest.raises(SetupError, match=f"{cause}.*python -m spacy download en_core_web_sm"):
        start(shop)

    def tagger(title):
        return [SimpleNamespace(text=word, pos_="PROPN" if word == "Mug" else "ADJ") for word in title.split()]

    for name in ("spacy", nouns.MODEL):
        module = ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        module.load = lambda exclude: tagger
        monkeypatch.setitem(sys.modules, name, module)
    for cached in (nouns.tag, nouns._tagger):
        request.addfinalizer(cached.cache_clear)
    env = start(shop)
    assert reward.type_factor(env.catalogue[1], env.catalogue[0]) == 1
    assert nouns.title_nouns(env.catalogue[1]) == ["mug"]


def test_a_file_of_nouns_needs_no_spacy(shop, monkeypatch):
    for name in ("spacy", nouns.MODEL):
        monkeypatch.setitem(sys.modules, name, None)
    assert follow_expert(start(shop))["success"]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("items_shuffle_1000.json", json.dumps(ITEMS)[:-1], "not a whole JSON list"),
        ("items_shuffle_1000.json", "<html>", "not a whole JSON list"),
        ("items_shuffle_1000.json", "{}", "holds no products"),
        ("items_shuffle_1000.json", "[]", "holds no products"),
        ("items_shuffle_1000.json", json.dumps([ITEMS[0], {"asin": "A2"}]), "Product 2 of .*small_description"),
        ("items_ins_v2_1000.json", "{", "items_ins_v2_1000.json is not JSON"),
        ("title_nouns.json", "[]", "title_nouns.json must hold a JSON object"),
    ],
    ids=["cut", "page", "object", "empty", "field", "attributes", "nouns"],
)
def test_bad_data_is_refused(shop, file, text, cause):
    (shop / file).write_text(text)
    with pytest.raises(SetupError, match=cause):
        start(shop)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "train"}, "train split is empty"),
        ({"split": "dev"}, "train, valid or test"),
        ({"reward": "dense"}, "score or success"),
        ({"catalogue": 1000}, "small or full"),
        ({"goals": "human"}, "items_human_ins.json is missing"),
        ({"valid_goals": -1}, "whole number"),
        ({"show_instruction": "no"}, "true or false"),
        ({"data": None}, "arl data webshop"),
    ],
)
def test_bad_options_are_refused(shop, options, cause):
    with pytest.raises(SetupError, match=cause):
        arl_envs.make("webshop", **{"data": shop, "split": "test"} | options)
