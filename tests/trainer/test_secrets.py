"""Keys and passwords reach nothing that people share."""

import json
import shutil

import pytest

from arl_trainer.cli import main
from arl_trainer.core.redaction import redacted
from tests.support.environments import Quiz, train_quiz
from tests.support.processes import free_port
from tests.support.run_folders import write_run

KEY, NEW_KEY, PASSWORD = "made-up-key-1", "made-up-key-2", "made-up:p@ssword"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr("arl_trainer.core.redaction._known", set())


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("api_key", "abc", "(hidden)"),
        ("judgeApiKey", "abc", "(hidden)"),
        ("openai_key", "0123456789", "(hidden)"),
        ("password", 1234, "(hidden)"),
        ("headers", {"X-Auth-Token": "abc", "Accept": "*"}, {"X-Auth-Token": "(hidden)", "Accept": "*"}),
        ("credentials", ["me", "abc"], ["(hidden)", "(hidden)"]),
        ("db", "postgres://me:a/b@db.invalid:5432/x", "postgres://me:(hidden)@db.invalid:5432/x"),
        ("url", "https://judge.invalid/v1?n=2&api-key=abc", "https://judge.invalid/v1?n=2&api-key=(hidden)"),
        ("command", "judge --token abc --max-tokens 9", "judge --token (hidden) --max-tokens 9"),
        ("dsn", "host=db password=abc", "host=db password=(hidden)"),
        ("other", "Authorization: Basic bWU6cHc=", "Authorization: Basic (hidden)"),
        ("other", '{"api_key": "abc-123"}', '{"api_key": "(hidden)"}'),
        ("other", "https://me@corp.invalid:abc@judge.invalid/", "https://me@corp.invalid:(hidden)@judge.invalid/"),
        ("other", "me:abc@db.invalid:5432/x", "me:(hidden)@db.invalid:5432/x"),
        ("args", ["--api-key", "abc", "--size", "9"], ["--api-key", "(hidden)", "--size", "9"]),
        *((name, "abc-123", "(hidden)") for name in ("API_KEY_2", "openaikey", "github_pat", "db_pw", "token_value")),
        *((name, value, value) for name, value in {"answer_key": "ground_truth_1", "password_length": 8}.items()),
        *((name, value, value) for name, value in {"sort_key": "name", "stop_token": "<|im_end|>"}.items()),
        *((name, value, value) for name, value in {"secret": 42, "url": "http://judge.invalid:8000/a@b"}.items()),
    ],
)
def test_what_counts_as_a_secret(name, value, shown):
    settings = {"env": {"options": {name: value}}, "algorithm": {"state_key": "observation_1"}}
    assert redacted(settings) == settings | {"env": {"options": {name: shown}}}


def test_a_secret_reaches_only_the_environment_and_a_private_file(tiny_model, tmp_path, monkeypatch, capsys):
    given, real = [], Quiz.__init__

    def build(quiz, **options):
        given.append(options["api_key"])
        real(quiz)

    def wins(quiz, _):
        if quiz.task % 8 == 0:
            raise ValueError(f"{given[-1]} and {PASSWORD} were refused")
        return True

    monkeypatch.setattr(Quiz, "__init__", build)
    monkeypatch.setattr(Quiz, "wins", wins)
    run = tmp_path / "run"
    settings = {"env__options__url": f"https://me:{PASSWORD}@judge.invalid", "run__outage_seconds": 0}
    settings |= {"run__sinks": "tensorboard", "eval__episodes": 32}
    train_quiz(tiny_model, run, run__steps=1, env__options__api_key=KEY, **settings)
    train_quiz(tiny_model, run, env__options__api_key=NEW_KEY, **settings)
    given.clear()
    for command in (["eval", run, "--json"], ["report", run], ["compare", run, "--out", run / "plot.svg"]):
        main(list(map(str, command)))
    assert set(given) == {NEW_KEY}

    said = "".join(capsys.readouterr())
    assert "(hidden) and (hidden) were refused" in said
    holders = [file for file in run.rglob("*") if file.is_file() and b"made-up" in file.read_bytes()]
    assert "made-up" not in said
    assert [(file.name, file.stat().st_mode & 0o777) for file in holders] == [(".secrets.json", 0o600)]

    shared = shutil.copytree(run, tmp_path / "shared", ignore=shutil.ignore_patterns(".secrets.json"))
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(shared), "--env.options.url=https://judge.invalid"])
    assert "Pass it as --env.options.api_key" in capsys.readouterr().err


def test_the_report_of_an_earlier_releases_run_hides_them(tmp_path):
    run = write_run(tmp_path / "run", [{"step": 0, "eval/success": 0.5}], env__options={"api_key": KEY})
    main(["report", str(run)])
    assert KEY not in (run / "report.html").read_text()


@pytest.mark.parametrize("scheme", ["http", "ftp"])
def test_a_servers_password_stays_out_of_messages(tiny_model, tmp_path, capsys, scheme):
    urls = json.dumps([f"{scheme}://me:pw1@127.0.0.1:{free_port()}"])
    with pytest.raises(SystemExit, match="2"):
        train_quiz(tiny_model, tmp_path, rollout__engine="vllm", rollout__urls=urls)
    said = capsys.readouterr().err
    assert "(hidden)@127.0.0.1" in said
    assert "pw1" not in said
