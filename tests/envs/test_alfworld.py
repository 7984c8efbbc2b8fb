import json
import random
import sys
from contextlib import closing
from pathlib import Path

import pytest

from arl_envs import make
from arl_envs.alfworld.games import TASK_TYPES
from arl_envs.errors import SetupError
from tests.envs.games import NONSENSE, follow_expert
from tests.support.cases import DATA, cases, needs_data
from tests.support.processes import python

SAMPLE = DATA / "alfworld"


def transcripts(folder, in_ci):
    """A parameter for each recording. Loading a game takes a second, so those not numbered in `in_ci` are slow."""
    parameters = []
    for number, case in enumerate(cases("ARL_TEST_DATA", f"{folder}/transcripts.jsonl")):
        speed = pytest.mark.heavy if number in in_ci else pytest.mark.slow
        parameters.append(pytest.param(folder, *case.values, id=f"{folder}-{case.id}", marks=[*case.marks, speed]))
    return parameters


ONE_OF_EACH_TASK_TYPE = (0, 3, 22, 24, 38, 41)  # and of each split
TRANSCRIPTS = transcripts("alfworld", in_ci=ONE_OF_EACH_TASK_TYPE) + transcripts("alfworld_move", in_ci=[0])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ARL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))  # importing the package makes this folder


@pytest.fixture
def env():
    with closing(make("alfworld", SAMPLE, "test", task_types="pick_and_place_simple")) as env:
        yield env


def write_game(root, task, split="train", text=None, solvable=True):
    file = root / "json_2.1.1" / split / task / "trial_1" / "game.tw-pddl"
    file.parent.mkdir(parents=True)
    file.write_text(text or json.dumps({"pddl_domain": "", "grammar": "", "pddl_problem": "", "solvable": solvable}))


def count_calls(monkeypatch, owner, name):
    """Returns a list that grows by one at each call."""
    calls = []
    original = getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.conformance
@pytest.mark.parametrize(("folder", "recording"), TRANSCRIPTS)
def test_replays_the_package(folder, recording):
    with closing(make("alfworld", DATA / folder, recording["split"])) as env:
        seed = [game.path for game in env.games].index((DATA / folder / recording["game"]).resolve())
        text, first = env.reset(seed=seed)
        assert (text, first["actions"]) == (recording["observation"], recording["admissible"])
        assert (first["task"], first["task_type"]) == (recording["task"], recording["task_type"])
        for step in recording["steps"]:
            text, reward, ended, _, info = env.step(step["action"])
            assert (text, info["actions"]) == (step["observation"], step["admissible"])
            assert (reward, ended) == (step["reward"], step["done"])
        assert info["success"] == recording["won"]
        assert env.reset(seed=seed + env.num_tasks) == (recording["observation"], first)


@needs_data
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("folder", "split", "count"),
    [
        ("alfworld_move", "test", 1),
        pytest.param("alfworld_move", "test", None, marks=pytest.mark.slow),
        pytest.param("alfworld", "train", None, marks=pytest.mark.slow),
        pytest.param("alfworld", "valid_seen", None, marks=pytest.mark.slow),
        pytest.param("alfworld", "test", None, marks=pytest.mark.slow),
    ],
)
def test_the_expert_wins_every_game(folder, split, count):
    with closing(make("alfworld", DATA / folder, split)) as env:
        for seed, game in enumerate(env.games[:count]):
            env.reset(seed=seed)
            rewards, info = follow_expert(env, 50)
            assert (info["success"], sum(rewards), rewards[-1]) == (True, 1, 1), game


@needs_data
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("folder", "turns"),
    [
        ("alfworld_move", 10),
        pytest.param("alfworld_move", 30, marks=pytest.mark.slow),
        pytest.param("alfworld", 30, marks=pytest.mark.slow),
    ],
)
def test_a_random_walk_reads_as_in_the_plain_engine(folder, turns):
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    rng = random.Random(0)
    plain = AlfredDemangler(PddlEnv(EnvInfos(admissible_commands=True)))
    with closing(make("alfworld", DATA / folder, "test")) as env, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", sys.argv)
        plain.load(str(env.games[0].path))
        state = plain.reset()
        env.reset(seed=0)
        for turn in range(turns):
            commands = state["admissible_commands"]
            if turn % 10 == 9:
                action = "fly"
            elif turn % 3 == 0:
                action = rng.choice(commands)
            else:
                action = rng.choice([command for command in commands if not command.startswith("go to")])
            state, _, _ = plain.step(action)
            text, *_, info = env.step(action)
            assert (text, info["actions"]) == (state.feedback, state["admissible_commands"])


@needs_data
@pytest.mark.heavy
def test_the_expert_plans_again_only_after_a_deviation(env, monkeypatch):
    from arl_envs.alfworld.engine import Engine

    plans = count_calls(monkeypatch, Engine, "plan")
    env.reset(seed=0)
    env.step(env.expert())
    env.step("dance")
    env.step("inventory")
    assert follow_expert(env)[1]["success"]
    assert len(plans) == 1

    env.reset(seed=0)
    while not (action := env.expert()).startswith("take"):
        env.step(action)
    actions = env.step(action)[4]["actions"]
    env.step(next(action for action in actions if action.startswith("go to") and action != env.expert()))
    rest = []
    terminated = False
    while not terminated:
        rest.append(env.expert())
        _, _, terminated, _, _ = env.step(rest[-1])
    assert len(plans) == 3
    assert not any(action.startswith("take") for action in rest)  # it starts from the object in hand


@needs_data
@pytest.mark.heavy
def test_a_group_shares_one_translation_but_no_state(monkeypatch):
    from arl_envs.alfworld import engine

    engine.translate.cache_clear()
    translations = count_calls(monkeypatch, engine, "_pddl2sas")
    arguments = list(sys.argv)
    group = [make("alfworld", SAMPLE) for _ in range(3)]
    starts = [env.reset(seed=0) for env in group]
    assert starts == [starts[0]] * 3
    assert (len(translations), sys.argv) == (1, arguments)
    assert follow_expert(group[0])[1]["success"]
    assert group[1].step("inventory")[4]["state"] == starts[0][1]["state"]
    for env in group:
        env.close()


@needs_data
@pytest.mark.heavy
def test_a_closed_environment_hands_on_its_native_library(env):
    def libraries():
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "libdownward" in line}

    env.reset(seed=0)
    env.close()
    before = libraries()
    for _ in range(3):
        with closing(make("alfworld", SAMPLE, "test", task_types=["pick_and_place_simple"])) as other:
            other.reset(seed=0)
    assert libraries() == before != set()


@needs_data
@pytest.mark.heavy
def test_the_state_forgets_the_route_and_is_the_same_in_every_process(env):
    _, start = env.reset(seed=0)
    first, *_, last = (action for action in start["actions"] if action.startswith("go to"))
    direct, elsewhere, back = (env.step(action)[4]["state"] for action in (first, last, first))
    assert direct == back
    assert len({start["state"], direct, elsewhere}) == 3
    script = (
        f"import sys, arl_envs; env = arl_envs.make('alfworld', {str(SAMPLE)!r}, 'test', task_types={TASK_TYPES[0]!r});"
        f"env.reset(seed=0); print(env.step({first!r})[4]['state']); assert 'torch' not in sys.modules"
    )
    assert python("-c", script, PYTHONHASHSEED="5").stdout.strip() == direct


@needs_data
@pytest.mark.heavy
def test_an_action_that_is_not_admissible_does_nothing(env):
    _, start = env.reset(seed=0)
    for action in [*NONSENSE, start["actions"][0].upper()]:
        assert env.step(action) == ("Nothing happens.", 0, False, False, start | {"valid": False, "success": False})


@needs_data
@pytest.mark.heavy
def test_help_can_be_hidden():
    for hidden in (False, True):
        with closing(make("alfworld", DATA / "alfworld_move", "test", hide_help=hidden)) as env:
            assert ("help" in env.reset(seed=0)[1]["actions"]) != hidden


@needs_data
def test_splits_and_task_types():
    games = {split: make("alfworld", SAMPLE, split).games for split in ("train", "test", "valid_seen", "valid_unseen")}
    assert games.pop("test") == games["valid_unseen"]
    for split, found in games.items():
        assert {game.path.parts[-4] for game in found} == {split}
        assert {game.task_type for game in found} == set(TASK_TYPES)
    some = make("alfworld", SAMPLE / "json_2.1.1", task_types=", ".join(TASK_TYPES[1:3]))
    assert some.games == [game for game in games["train"] if game.task_type in TASK_TYPES[1:3]]


def test_keeps_the_games_that_the_package_keeps(tmp_path):
    root = tmp_path / "movable"  # only the part below it counts
    write_game(root, "pick_and_place_simple-Pen-None-Desk-1")
    write_game(root, "pick_and_place_simple-Pen-None-Desk-2", solvable=False)
    write_game(root, "pick_and_place_simple-AppleSliced-None-Desk-3")
    write_game(root, "pick_and_place_with_movable_recep-Pen-Mug-Desk-4")
    assert [game.path.parts[-3][-1] for game in make("alfworld", root).games] == ["1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Run `arl data alfworld`"),
        ({"split": "dev"}, "split is 'dev'"),
        ({"split": "valid_seen"}, "valid_seen games are not at"),
        ({"split": "test"}, r"game\.tw-pddl cannot be read"),
        ({"task_types": ["heat"]}, "one or more of: pick_and_place_simple"),
        ({"task_types": []}, "one or more of"),
        ({"task_types": "look_at_obj_in_light"}, "no solvable train game"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    write_game(tmp_path, "pick_and_place_simple-Pen-None-Desk-1")
    write_game(tmp_path, "pick_and_place_simple-Pen-None-Desk-1", "valid_unseen", text='{"pddl_dom')
    with pytest.raises(SetupError, match=message):
        make("alfworld", **{"data": tmp_path} | options)
