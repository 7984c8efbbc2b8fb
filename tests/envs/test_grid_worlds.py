import hashlib
import random
from collections import Counter

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from arl_envs import make
from arl_envs.errors import SetupError
from tests.envs.games import NONSENSE, follow_expert
from tests.support.cases import DATA, cases, needs_data
from tests.support.processes import python

NAMES = ["frozenlake", "sokoban"]
BOXOBAN = DATA / "sokoban" / "boxoban"
CORRIDOR = "#######\n#@ $ .#\n#######"
NOOK = "#####\n#.$@#\n# * #\n#####"
SYMBOLS = str.maketrans(" @$.*+", "_PXO√S")


def from_text(folder, text, **options):
    """An environment whose training levels are those of one file."""
    (folder / "train").mkdir()
    (folder / "train" / "000.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    return make("sokoban", folder, **options)


@pytest.mark.parametrize("name", NAMES)
def test_follows_the_gymnasium_api(name):
    check_env(make(name), skip_render_check=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("frozenlake", {}),
        ("frozenlake", {"size": 8, "holes": 0.3}),
        ("frozenlake", {"size": 8, "moves_per_turn": 5}),
        ("sokoban", {}),
        ("sokoban", {"layout": "ragen", "moves_per_turn": 5}),
        ("sokoban", {"layout": "ragen", "size": 8, "boxes": 2}),
        ("sokoban", {"size": 8, "boxes": 2}),
    ],
)
def test_the_expert_wins_and_a_win_is_worth_one(name, options):
    env = make(name, **options)
    for seed in range(25):
        env.reset(seed=seed)
        rewards, info = follow_expert(env, 100)
        assert (info["success"], sum(rewards), rewards[-1]) == (True, 1, 1)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "options", "least_boards"),
    [("frozenlake", {}, 1000), ("sokoban", {}, 1000), ("sokoban", {"layout": "ragen"}, 500)],
)
def test_no_training_episode_passes_through_a_test_board(name, options, least_boards):
    rng = random.Random(0)
    boards = {"train": set(), "test": set()}
    for split, seen in boards.items():
        env = make(name, split=split, **options)
        for seed in range(1500):
            seen.add(env.reset(seed=seed)[1]["state"])
            seen.add(env.step(rng.choice(["up", "down", "left", "right"]))[4]["state"])
        assert len(seen) > least_boards
    assert not boards["train"] & boards["test"]


@pytest.mark.parametrize("name", NAMES)
def test_a_seed_is_a_task_in_every_process(name):
    script = f"import sys, arl_envs; print(arl_envs.make('{name}').reset(seed=7)[0]); assert 'torch' not in sys.modules"
    assert python("-c", script, PYTHONHASHSEED="5").stdout.strip() == make(name).reset(seed=7)[0]


@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_action_is_invalid_and_changes_nothing(name):
    env = make(name)
    board, _ = env.reset(seed=0)
    for action in ["jump", "up || down", *NONSENSE]:
        after, reward, ended, _, info = env.step(action)
        assert (after, reward, ended, info["valid"]) == (board, 0, False, False)
    assert env.step(" UP\n")[4]["valid"]


@pytest.mark.parametrize("slippery", [False, True])
def test_frozenlake_moves_as_gymnasium_does(slippery):
    env = make("frozenlake", slippery=slippery)
    for seed in range(15):
        board, _ = env.reset(seed=seed)
        layout = board.translate(str.maketrans("P_O", "SFH")).split()
        table = gymnasium.make("FrozenLake-v1", desc=layout, is_slippery=slippery).unwrapped.P
        for number, move in enumerate(["left", "down", "right", "up"]):
            seen = Counter()
            for rollout in range(60 if slippery else 1):
                env.reset(seed=seed, options={"rollout_seed": rollout})
                after, reward, ended, _, _ = env.step(move)
                cell = next(i for i, mark in enumerate(after.replace("\n", "")) if mark in "PX√")
                seen[cell, reward, ended] += 1
            assert set(seen) == {outcome[1:] for outcome in table[board.replace("\n", "").index("P")][number]}


def test_frozenlake_in_words():
    grid, words = make("frozenlake"), make("frozenlake", observation="words")
    for seed in range(50):
        rows = grid.reset(seed=seed)[0].split()
        marks = {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
        cell_of = {mark: cell for cell, mark in marks.items()}
        r, c = cell_of["P"]
        goal_r, goal_c = cell_of["G"]
        is_toward = {"up": goal_r < r, "down": goal_r > r, "left": goal_c < c, "right": goal_c > c}
        toward = [move for move in is_toward if is_toward[move]]
        around = {"up": (r - 1, c), "down": (r + 1, c), "left": (r, c - 1), "right": (r, c + 1)}
        holes = [move for move, cell in around.items() if marks.get(cell) == "O"] or ["none"]
        text, info = words.reset(seed=seed)
        assert text == f"The goal is {' and '.join(toward)}. Holes: {' and '.join(holes)}."
        assert info["state"].split() == rows


def test_max_distance_bounds_the_shortest_path():
    env = make("frozenlake", max_distance=1)
    for seed in range(20):
        env.reset(seed=seed)
        assert env.step(env.expert())[4]["success"]


@pytest.mark.conformance
@pytest.mark.parametrize("recording", cases("ARL_TEST_DATA", "sokoban/transitions.jsonl"))
def test_sokoban_replays_gym_sokoban(recording, tmp_path):
    env = from_text(tmp_path, "\n".join(recording["board"]), reward="shaped")
    env.reset(seed=0)
    for step in recording["steps"]:
        board, reward, ended, _, info = env.step(step["action"])
        assert board == "\n".join(step["board"]).translate(SYMBOLS)
        assert (reward, ended) == (pytest.approx(step["reward"]), step["done"])
    assert info["success"] == recording["success"]


@pytest.mark.parametrize(
    ("name", "options", "checksum"),
    [
        ("frozenlake", {}, "7e911bf5bdea"),
        ("frozenlake", {"slippery": True, "observation": "words"}, "d3e76766e65f"),
        ("sokoban", {}, "3ef80e03c4d5"),
    ],
)
def test_a_seed_keeps_its_board_between_releases(name, options, checksum):
    seen = hashlib.sha256()
    for split in ("train", "test"):
        env = make(name, split=split, **options)
        seen.update(env.instructions.encode())
        for seed in range(50):
            seen.update(repr((env.reset(seed=seed), env.step("left"))).encode())
    assert seen.hexdigest().startswith(checksum)


@pytest.mark.parametrize(("name", "options"), [("frozenlake", {"slippery": True}), ("sokoban", {"reward": "shaped"})])
def test_several_moves_in_a_turn_equal_the_same_moves_one_by_one(name, options):
    rng = random.Random(0)
    single = make(name, **options)
    several = make(name, moves_per_turn=5, **options)
    for seed in range(200):
        moves = rng.choices(["up", "down", "left", "right"], k=7)
        total = 0
        for env in (single, several):
            env.reset(seed=seed, options={"rollout_seed": 1})
        for move in moves[:5]:
            board, reward, ended, _, info = single.step(move)
            total += reward
            if ended:
                break
        assert several.step(" || ".join(moves)) == (board, total, ended, False, info)


def test_the_move_budget_truncates_and_an_unknown_word_spends_none_of_it(tmp_path):
    env = from_text(tmp_path, CORRIDOR, moves_per_turn=5, max_moves=4)
    assert env.reset(seed=0)[0].endswith("\nMoves left: 4")
    text, _, ended, truncated, info = env.step("up||jump|| RIGHT ")
    assert (text.split("\n")[1::2], ended, truncated) == (["#_PX_O#", "Moves left: 2"], False, False)
    assert (info["valid"], info["state"]) == (False, text)
    text, reward, ended, truncated, _ = env.step("up || right || right")
    assert (text.split("\n")[1], reward, ended, truncated) == ("#__PXO#", 0, False, True)
    env.reset(seed=0)
    assert env.step("up || right || right || right")[1:4] == (1, True, False)


@pytest.mark.parametrize(
    "text",
    [
        f"; 0\n{CORRIDOR}\n\n; 1\n{NOOK}\n\n",
        f"\ufeff; 0\n{CORRIDOR}\n; 1\n{NOOK}".replace("\n", "\r\n"),
        f"\n; 0\n{CORRIDOR}\n; 1\n{NOOK}\n".replace("\n", " \n\n"),
        f"{CORRIDOR}\n\n\n{NOOK}",
    ],
    ids=["plain", "bom-crlf", "blank-lines", "untitled"],
)
def test_level_files_as_people_save_them(tmp_path, text):
    env = from_text(tmp_path, text)
    assert env.num_tasks == 2
    assert [env.reset(seed=seed)[0] for seed in (0, 3)] == [level.translate(SYMBOLS) for level in (CORRIDOR, NOOK)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"; 0\n{NOOK}\n; 1\n{CORRIDOR.replace('$', 'B')}", {}, r"000\.txt, line 8: 'B' is none"),
        (f"; 0\n{NOOK.replace('@', ' ')}", {}, "line 2: the level has 0 players"),
        (CORRIDOR.replace(".", " "), {}, "1 boxes and 0 targets"),
        ("#@*#", {}, "no box left"),
        (b"\x80", {}, "Save it as UTF-8"),
        (NOOK.encode("utf-16"), {}, "not UTF-8. Save it as UTF-8"),
        ("", {}, "no train level"),
        (NOOK, {"split": "test"}, "no test level"),
        (NOOK, {"boxes": 2}, "levels come from data"),
        (NOOK, {"max_moves": 0}, "max_moves is 0"),
    ],
)
def test_a_bad_level_file_is_named(tmp_path, text, options, message):
    with pytest.raises(SetupError, match=message):
        from_text(tmp_path, text, **options)


@needs_data
@pytest.mark.parametrize("place", [".", "unfiltered", "hard", "medium/valid/000.txt"])
def test_boxoban_splits_share_no_level(place):
    def boards(split):
        env = make("sokoban", BOXOBAN / place, split)
        return {env.reset(seed=seed)[0] for seed in range(env.num_tasks)}

    train = boards("train")
    test = boards("test")
    assert not train & test
    files = [BOXOBAN / place] if place.endswith(".txt") else (BOXOBAN / place).rglob("*.txt")
    used = [file for file in files if place not in (".", "unfiltered") or file.parent.name in ("train", "test")]
    assert len(train | test) == sum(file.read_text().count(";") for file in used)


@needs_data
@pytest.mark.parametrize("stride", [pytest.param(64, marks=pytest.mark.heavy), pytest.param(1, marks=pytest.mark.slow)])
def test_the_expert_wins_boxoban_levels(stride):
    places = [("unfiltered", "train"), ("unfiltered", "valid"), ("unfiltered", "test"), ("medium", "test")]
    for place, split in [*places, ("hard", "train"), ("hard", "test")]:
        env = make("sokoban", BOXOBAN / place, split, moves_per_turn=100)
        for seed in range(0, env.num_tasks, stride):
            env.reset(seed=seed)
            assert follow_expert(env, 5)[1]["success"], (place, split, seed)
