"""A reported score is over every episode, on a fair sample of tasks that training never saw."""

import json
import random
from collections import Counter

import pytest

from arl_trainer.cli import main
from arl_trainer.engines.builtin import BuiltinEngine
from tests.support.environments import Corridor, Quiz, train_quiz
from tests.support.runs import episodes, metrics

QUIZ = "tests.support.environments:Quiz"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("arl_trainer.rollout.retries.BRIEF_SECONDS", 0.05)


@pytest.fixture
def evaluate(tiny_model, capsys):
    def run(*flags, target=(str(tiny_model), "--env.name", QUIZ, "--rollout.max_tokens=1")):
        capsys.readouterr()
        main(["eval", *map(str, (*target, *flags)), "--json"])
        return json.loads(capsys.readouterr().out)["overall"]

    return run


def questions(run, kind):
    lines = (line for file in run.glob(f"episodes/{kind}_*") for line in file.read_text().splitlines())
    return {json.loads(line)["turns"][0]["observation"] for line in lines}


@pytest.mark.parametrize("share", [0.25, 0.75])
def test_a_failure_that_an_action_causes_is_a_loss(evaluate, monkeypatch, share):
    monkeypatch.setattr(Quiz, "wins", lambda quiz, action: quiz.task % 4 < 4 * share or int("not a number"))
    row = evaluate("--eval.episodes=200")
    assert (row["episodes"], row["failed"], row["success"]) == (200, 200 * (1 - share), share)


def test_a_failure_does_not_escape_a_negative_return(evaluate, monkeypatch):
    monkeypatch.setattr(Quiz, "outcome", lambda quiz, won: (-1.0 if won else 1 / 0, {}))
    assert evaluate()["return"] == -1


def test_a_passing_failure_is_retried(evaluate, monkeypatch):
    tried = Counter()

    def wins(quiz, action):
        tried[quiz.task] += 1
        return tried[quiz.task] > quiz.task % 2 or {}["not yet"]

    monkeypatch.setattr(Quiz, "wins", wins)
    row = evaluate()
    assert (row["success"], row["failed"]) == (1, 0)


def test_a_retry_gives_no_second_chance(evaluate, monkeypatch):
    coin = random.Random(0)
    monkeypatch.setattr(Quiz, "wins", lambda *_: coin.random() < 0.55 or int("not a number"))
    assert evaluate("--eval.episodes=200")["success"] == pytest.approx(0.55, abs=0.1)


def test_a_retry_repeats_the_failed_reply_without_the_engine(evaluate, monkeypatch):
    replies, real = {}, BuiltinEngine.submit
    submitted = []
    monkeypatch.setattr(BuiltinEngine, "submit", lambda *given: submitted.append(1) or real(*given))

    def wins(quiz, action):
        if quiz.task not in replies:
            replies[quiz.task] = action
            raise ConnectionError
        return action == replies[quiz.task]

    monkeypatch.setattr(Quiz, "wins", wins)
    assert (evaluate("--eval.episodes=9")["success"], len(submitted)) == (1, 9)


def test_an_environment_that_always_fails_gets_no_score(evaluate, monkeypatch, capsys):
    monkeypatch.setattr(Quiz, "wins", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="2"):
        evaluate()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_sorted_split_is_sampled_fairly(evaluate, monkeypatch):
    monkeypatch.setattr(Quiz, "wins", lambda quiz, action: quiz.task < 8500)  # the first quarter of the test split
    row = evaluate("--env.options.size=10000")
    assert row["tasks"] == 128
    assert row["interval"][0] < 0.25 < row["interval"][1]


def test_each_task_of_a_small_split_has_the_same_weight(evaluate, monkeypatch):
    monkeypatch.setattr(Quiz, "wins", lambda quiz, action: quiz.task == 12)
    row = evaluate("--env.options.size=15", "--eval.episodes=4")
    assert (row["tasks"], row["episodes"], row["success"]) == (3, 6, pytest.approx(1 / 3))


def test_a_long_prompt_is_played_or_refused(evaluate, monkeypatch, capsys):
    monkeypatch.setattr(Quiz, "question", lambda quiz, seed: f"{seed}" + " #" * 2100 * (seed == 9))
    monkeypatch.setattr(Quiz, "wins", lambda *_: True)
    flags = "--env.options.size=10", "--eval.episodes=2"
    assert evaluate(*flags)["success"] == 1
    with pytest.raises(SystemExit, match="2"):
        evaluate(*flags, "--rollout.max_context=4096")
    assert "Pass --rollout.max_context 42" in capsys.readouterr().err


@pytest.mark.heavy
def test_a_file_in_eval_data_is_played_whole_and_never_trained_on(tiny_model, tmp_path):
    def save(name, numbers, space=" "):
        rows = (json.dumps({"problem": f"Write{space}{number}.", "answer": number}) for number in numbers)
        (tmp_path / name).write_text("\n".join(rows))
        return tmp_path / name

    data = {"env__data": save("train.jsonl", range(30)), "eval__data": save("test.jsonl", [*range(20, 35)] * 2, "  ")}
    run = train_quiz(tiny_model, tmp_path / "run", env__name="math", env__workers=0, rollout__tasks=24, **data)
    assert questions(run, "eval") == {f"Write  {number}." for number in range(20, 35)}
    assert questions(run, "train") <= {f"Write {number}." for number in range(20)}
    assert metrics(run)[1]["train/episodes"] == 48


@pytest.mark.parametrize(
    ("question", "changes"),
    [
        (lambda _, seed: f"Question {seed}", {"env__options__size": 40, "eval__options__size": 20}),
        (lambda _, seed: f"Question {seed % 90}", {"env__options__size": 100}),  # a list that holds some twice
    ],
)
def test_no_test_task_is_trained_on(tiny_model, tmp_path, monkeypatch, question, changes):
    monkeypatch.setattr(Quiz, "question", question)
    run = train_quiz(tiny_model, tmp_path, rollout__tasks=80, eval__episodes=20, **changes)
    assert not questions(run, "eval") & questions(run, "train")


def test_a_list_without_num_tasks_is_refused_and_a_hidden_state_is_not(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Quiz, "question", lambda _, seed: f"Question {seed % 5}")
    train_quiz(tiny_model, tmp_path / "counted", run__steps=0)
    monkeypatch.setattr(Quiz, "num_tasks", None)
    with pytest.raises(SystemExit, match="2"):
        train_quiz(tiny_model, tmp_path / "listed")
    assert "Set num_tasks" in capsys.readouterr().err
    monkeypatch.setattr(Quiz, "question", lambda *_: "Guess my number.")
    train_quiz(tiny_model, tmp_path / "guessing", run__steps=0)


def test_the_best_policy_is_picked_on_other_tasks_than_the_tests(tiny_model, tmp_path, monkeypatch):
    """Test tasks are won only at step 1, and the others from step 2 on."""
    run = tmp_path / "run"

    def wins(quiz, action):
        step = len(metrics(run)) if (run / "metrics.jsonl").exists() else 0
        return step == 1 if quiz.task >= 800 else step >= 2

    monkeypatch.setattr(Quiz, "wins", wins)
    train_quiz(tiny_model, run, run__steps=3, eval__every=1)
    assert [line["eval/success"] for line in metrics(run)] == [0, 1, 0, 0]
    assert json.loads((run / "best" / "best.json").read_text())["step"] == 2


def test_without_success_the_return_judges(tiny_model, tmp_path, monkeypatch, evaluate, capsys):
    monkeypatch.setattr(Quiz, "outcome", lambda quiz, _: (random.Random(quiz.luck).random(), {}))
    run = train_quiz(tiny_model, tmp_path / "run", eval__samples=2)
    assert "test return" in capsys.readouterr().out
    assert not [key for line in metrics(run) for key in line if "success" in key or "pass@" in key]
    assert {episode["success"] for episode in episodes(run, 0, "eval")} == {None}
    assert json.loads((run / "best" / "best.json").read_text())["success"] is None
    row = evaluate(target=[run])
    assert (row["success"], row["interval"], row["return"]) == (
        None,
        None,
        pytest.approx(metrics(run)[2]["eval/return"]),
    )
    for command in (["eval", run], ["compare", run, "--out", tmp_path / "plot.png"], ["report", run]):
        main(list(map(str, command)))
    said = capsys.readouterr().out
    assert "eval/return at step 2" in said
    assert "success" not in said.replace(str(tmp_path), "")
    assert "Test return" in (run / "report.html").read_text()


def test_an_environment_that_tells_only_of_wins_has_a_success_rate(evaluate, monkeypatch):
    monkeypatch.setattr(Quiz, "outcome", lambda _, won: (float(won), {"success": True} if won else {}))
    assert evaluate("--eval.episodes=200")["success"] == 0.5


@pytest.mark.parametrize("flags", [[], ["--rollout.window=0"], ["--rollout.context=history"]])
def test_the_first_observation_is_in_every_prompt_once(capsys, flags):
    main(["play", f"{Corridor.__module__}:Corridor", "--by", "expert", *flags])
    prompts = capsys.readouterr().out.split("── turn")[1:]
    grows = "--rollout.context=history" in flags  # then only the new part is shown
    assert [prompt.count("say word") for prompt in prompts] == ([1, 0, 0, 0, 0] if grows else [1] * 5)
