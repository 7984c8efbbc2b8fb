"""Each method of the four papers, in whole runs of a tiny model."""

import pytest
from torch.testing import assert_close

from arl_trainer.algorithms.advantages import AdvantageEstimator
from arl_trainer.cli import main
from arl_trainer.config.presets import PRESETS
from arl_trainer.learner.dispatch import Dispatcher
from arl_trainer.learner.transformers.network import TransformersNetwork
from tests.support.runs import assert_same_run, episodes, final_weights, flags, metrics, train

pytestmark = pytest.mark.heavy

SHORT_STRATEGIES = {"algorithm__strategies": 2, "algorithm__candidates": 2, "algorithm__strategy_tokens": 2}


def refusal(capsys, model, folder, **changes):
    with pytest.raises(SystemExit, match="2"):
        train(model, folder / "run", **changes)
    assert not (folder / "run").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_from_the_command_line(cloned, tmp_path, preset):
    """With the preset's own values, and none of a recipe's."""
    (tmp_path / "plain.toml").write_text(
        "[model]\ndtype = 'float32'\n"  # auto depends on the CPU
        "[env]\nname = 'frozenlake'\nmax_turns = 3\noptions = {observation = 'words', max_distance = 2}\n"
        "[rollout]\nmax_tokens = 3\nwindow = 0\ntags = false\nshow_actions = false\n"
    )
    given = flags(cloned, tmp_path / "run", algorithm__preset=preset, sft__steps=0, **SHORT_STRATEGIES)
    main(["train", str(tmp_path / "plain.toml"), *given])
    for line in metrics(tmp_path / "run")[1:]:
        assert line["grad_norm"] > 0
        assert line["logprob_gap"] < 1e-4
        assert line["clipped_first"] == 0
        assert ("value_loss" in line) == (preset in ("ppo", "starpo", "starpo-s"))


@pytest.fixture(scope="module")
def apprentice(tiny_model, tmp_path_factory):
    """It leans a little towards the goal. From no lean at all, RL first wanders for a time that rounding decides."""
    folder, moves = tmp_path_factory.mktemp("apprentice"), ("up", "down", "left", "right")
    rows = [f"The goal is {goal}. Holes: none.,{move}" for goal in moves for move in (goal, *moves)]
    (folder / "shown.csv").write_text("\n".join(["observation,action", *rows]))
    cloning = {"sft__source": "file", "sft__data": folder / "shown.csv", "sft__episodes": 20, "sft__steps": 150}
    return train(tiny_model, folder, run__steps=0, sft__lr=1e-3, **cloning) / "model"


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("sampo", {}),
        ("grpo", {}),
        ("rloo", {"algorithm__kl_coef": 0.01}),
        ("ppo", {"rollout__tasks": 64, "rollout__group_size": 1, "learner__critic_lr": 1e-3}),
        ("starpo-s", {"algorithm__keep_fraction": 0.5, "learner__critic_lr": 1e-3}),
        ("strata", SHORT_STRATEGIES | {"rollout__tasks": 8, "rollout__group_size": 4, "algorithm__kappa": 0}),
    ],
)
def test_a_tiny_model_learns_under_each_family(apprentice, tmp_path, preset, changes):
    task = {"env__options__max_distance": 1, "env__options__holes": 0, "env__max_turns": 1, "eval__episodes": 64}
    settings = {"algorithm__minibatches": 2, "algorithm__kl_coef": 0.05, "rollout__tasks": 16, "rollout__group_size": 8}
    settings |= {"run__steps": 18, "sft__steps": 0, "learner__lr": 1e-3, "eval__every": 0, "eval__temperature": 1}
    history = metrics(train(apprentice, tmp_path, algorithm__preset=preset, **task | settings | changes))
    assert history[0]["eval/success"] < 0.55
    assert history[-1]["eval/success"] > 0.8
    assert max(line["logprob_gap"] for line in history[1:]) < 1e-4
    assert max(line["clipped"] for line in history[1:]) > 0
    assert max(line["low_ratio_negative"] for line in history[1:]) > 0
    assert (max(line["train/episodes"] for line in history[1:]) > 128) == (preset == "sampo")  # further rounds
    if preset == "starpo-s":
        assert len(episodes(tmp_path, 1)) == 64


def test_a_critic_resumes_with_its_run(cloned, tmp_path):
    settings = {"algorithm__preset": "ppo", "learner__critic_lr": 1e-2, "sft__steps": 1, "eval__every": 2}
    train(cloned, tmp_path / "broken", run__steps=2, **settings)
    assert_same_run(*(train(cloned, tmp_path / name, run__steps=4, **settings) for name in ("broken", "whole")))


@pytest.mark.parametrize("minibatches", [1, 2])
def test_idle_turns_skip_the_backward_pass_and_change_nothing(cloned, tmp_path, monkeypatch, minibatches):
    settings = {"algorithm__preset": "rloo", "algorithm__kl_coef": 0, "algorithm__minibatches": minibatches}
    settings |= {"env__options__observation": "grid", "rollout__tasks": 12, "sft__steps": 0, "run__steps": 1}
    settings |= {"learner__max_grad_norm": 1e-10, "learner__lr": 1.0}  # so that Adam's step is linear in the gradient
    lean = metrics(train(cloned, tmp_path / "lean", **settings))[1]
    monkeypatch.setattr(Dispatcher, "_pays_to_set_aside", lambda *_: False)
    whole = metrics(train(cloned, tmp_path / "whole", **settings))[1]
    assert 0 < lean.pop("learner_tokens") < 0.7 * whole.pop("learner_tokens")
    assert lean.pop("tokens_saved") > whole.pop("tokens_saved")
    assert lean == pytest.approx(whole, rel=1e-4, abs=1e-6)
    assert_close(final_weights(tmp_path / "lean"), final_weights(tmp_path / "whole"), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm__minibatches": 2, "algorithm__epochs": 2, "algorithm__tis_cap": 2},
        {"algorithm__minibatches": 1, "algorithm__epochs": 2},
        {"algorithm__minibatches": 2, "algorithm__preset": "rloo", "algorithm__kl_coef": 0, "rollout__tasks": 12},
    ],
    ids=["epochs", "one_minibatch", "idle_turns"],
)
def test_the_first_update_supplies_its_own_old_logprobs_and_changes_nothing(cloned, tmp_path, monkeypatch, settings):
    settings = settings | {"sft__steps": 0, "eval__episodes": 1, "env__options__observation": "grid"}
    passes = []
    infer = TransformersNetwork.infer

    def counted(network, packs, head, *, reference):
        passes[-1] += len(packs)
        infer(network, packs, head, reference=reference)

    def run(name):
        passes.append(0)
        return metrics(train(cloned, tmp_path / name, **settings))[2]

    monkeypatch.setattr(TransformersNetwork, "infer", counted)
    skipping = run("skipping")
    needs = AdvantageEstimator.needs
    monkeypatch.setattr(AdvantageEstimator, "needs", lambda self, count, **_: needs(self, count, checks_first=True))
    assert skipping == pytest.approx(run("scoring"), rel=1e-3, abs=1e-6)
    assert passes[0] == passes[1] - 1
    assert skipping["grad_norm"] > 0


def test_a_curriculum_moves_through_its_stages_and_stays_in_the_last(cloned, tmp_path):
    stages = "[{steps = 2, max_turns = 1}, {steps = 1, options = {observation = 'grid'}}]"
    history = metrics(train(cloned, tmp_path, curriculum__stages=stages, run__steps=4, sft__steps=0))
    assert [(line["stage"], line["train/turns"] == 1) for line in history[1:]] == [(0, True)] * 2 + [(1, False)] * 2
    in_words = [episodes(tmp_path, step)[0]["turns"][0]["observation"].startswith("The goal") for step in (2, 3, 4)]
    assert in_words == [True, False, False]
    assert episodes(tmp_path, 4, "eval")[0]["turns"][0]["observation"].startswith("The goal")


def test_a_mix_follows_its_weights_and_has_metrics_for_each(cloned, tmp_path):
    settings = {"env__mix": "[{name = 'sokoban', max_turns = 2}]", "env__weight": 3, "sft__steps": 1}
    last = metrics(train(cloned, tmp_path, **settings))[-1]
    assert (last["train/env/frozenlake/episodes"], last["train/env/sokoban/episodes"]) == (12, 4)
    assert (last["eval/episodes"], last["eval/env/sokoban/episodes"]) == (16, 8)
    assert last["eval/env/sokoban/turns"] <= 2 < last["eval/env/frozenlake/turns"]
    assert last["eval/success"] == (last["eval/env/frozenlake/success"] + last["eval/env/sokoban/success"]) / 2
    assert {episode["env"] for episode in episodes(tmp_path, 2)} == {"frozenlake", "sokoban"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm__preset": "rloo", "rollout__group_size": 1}, "a lone episode has no baseline"),
        ({"algorithm__preset": "starpo-s", "rollout__group_size": 1}, "the variance filter judges a task"),
        ({"algorithm__filter": "farthest-point"}, "gigpo writes none"),
        ({"algorithm__preset": "strata", "algorithm__candidates": 3}, "too few to pick 4"),
        ({"algorithm__preset": "strata", "algorithm__strategy_tokens": 16380}, "more than rollout.max_context"),
        ({"algorithm__estimator": "bilevel-gae", "algorithm__reward_kl_coef": 0.1}, "takes no KL in its rewards"),
        ({"algorithm__estimator": "gea"}, "Did you mean gae?"),
        ({"algorithm__length_penalty": 1}, "more than rollout.max_tokens"),
        ({"reward__source": "judge"}, "--reward.model NAME"),
        ({"reward__model": "some"}, "set, but not used"),
        ({"sft__source": "file"}, "--sft.data PATH"),
        ({"run__budget": 1000}, "steps of a fixed size"),
        ({"run__budget": 100, "algorithm__filter": "none"}, "cloning costs 400"),
        ({"env__mix": "[{name = 'frozenlake'}]"}, "Give each a label"),
        ({"env__mix": "[{name = 'sokoban', wieght = 2}]"}, "Did you mean weight?"),
        ({"env__mix": "[{name = 'sokobam'}]"}, "Did you mean 'sokoban'?"),
        ({"curriculum__stages": "[{max_turns = 2}]"}, "curriculum.stages.0.steps is not set"),
        ({"curriculum__stages": "[{steps = 9}, {steps = 1, options = {sise = 5}}]"}, "Did you mean 'size'?"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(tiny_model, tmp_path, capsys, changes, message):
    assert message in refusal(capsys, tiny_model, tmp_path, **changes)
