import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from arl_trainer.algorithms.strata import farthest_point
from arl_trainer.collect.strata import embed, parse_judgment
from arl_trainer.core.rollouts import episodes_of
from arl_trainer.rollout.starts import HeldOut
from arl_trainer.training.building import build_collector, build_evaluator
from tests.support.rollouts import Scripted, runner_for
from tests.support.runs import episodes, metrics, resolved, train
from tests.trainer.test_methods import refusal

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PLANS = ["Go up first.", "First go up.", "Move up at first.", "Bake a cake.", "Start by going up.", "Up comes first."]


def collected(ranks, model, *, evaluate=False, **changes):
    """Against an engine that writes PLANS in turn, moves up, and lists the second turn."""
    settings = {"algorithm__preset": "strata", "algorithm__strategies": 2, "algorithm__candidates": 6}
    config, pretrained = resolved(model, rollout__tasks=2, rollout__group_size=3, **settings | changes)
    prompts = {"strategy": [], "judgment": [], "move": []}

    def reply(request):
        prompt = runner.chat.decode(request.prompt)
        kind = "strategy" if "Do not act yet" in prompt else "judgment" if "Which actions" in prompt else "move"
        texts = {"strategy": PLANS[len(prompts[kind]) % len(PLANS)], "judgment": "Useless: [2]", "move": "up"}
        prompts[kind].append(prompt)
        return runner.chat.encode_reply(texts[kind])

    with runner_for(config, pretrained) as runner:
        runner.scheduler.attach(Scripted(reply))
        if evaluate:
            result = build_evaluator(config, pretrained, runner, HeldOut(), ranks).test()
        else:
            result = build_collector(config, runner, HeldOut(), ranks).batch(1)
        return result, prompts, runner.chat


def strategies(batch, group):
    return [batch.store[strategy].turns[0].action for strategy in group.strategies]


@pytest.mark.heavy
@pytest.mark.parametrize("context", ["window", "history"])
def test_a_step_picks_unlike_strategies_carries_them_and_judges(ranks, tiny_model, context):
    batch, prompts, chat = collected(ranks, tiny_model, rollout__context=context)
    assert (len(prompts["strategy"]), len(prompts["judgment"])) == (12, 12)
    for group in batch.kept:
        typical, odd = strategies(batch, group)
        assert ("up" in typical.lower(), odd) == (True, "Bake a cake.")
        assert [batch.store[episode].strategy for episode in group.episodes] == [typical] * 3 + [odd] * 3
        assert group.followed == (0, 0, 0, 1, 1, 1)
    for episode in map(batch.store.__getitem__, episodes_of(batch.kept)):
        assert all(episode.strategy in chat.decode(turn.tokens.prompt) for turn in episode.turns)
        assert [turn.flagged for turn in episode.turns] == [place == 1 for place in range(len(episode.turns))]
    trained = [turn for held in batch.trained.held().values() for turn in held.turns]
    assert any(turn.flagged for turn in trained)
    assert not any("Useless" in turn.text for turn in trained)


def test_the_candidates_and_the_judgment_can_be_left_out(ranks, tiny_model):
    batch, prompts, _ = collected(ranks, tiny_model, algorithm__filter="none", algorithm__kappa=0)
    assert strategies(batch, batch.kept[0]) == PLANS[:2]
    assert not prompts["judgment"]


def test_evaluation_writes_a_strategy_first(ranks, tiny_model):
    played, prompts, _ = collected(ranks, tiny_model, evaluate=True)
    assert [episode.strategy for episode in played.held().values()] == (PLANS * 2)[:8]
    assert all("Follow this strategy: " in prompt for prompt in prompts["move"])
    assert not prompts["judgment"]


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("[1, 3]", {1, 3}),
        ("Not [1], but [ 2 ].", {2}),
        ("[]", set()),
        ("[4]", None),
        ("[0]", None),
        ("2", None),
        ("", None),
    ],
)
def test_a_judgment_that_does_not_parse_flags_nothing(text, listed):
    assert parse_judgment(text, 3) == listed


@pytest.mark.heavy
def test_the_embeddings_are_the_encoders_mean_states():
    texts, tokenizer, model = (
        [*PLANS, PLANS[0]],
        AutoTokenizer.from_pretrained(ENCODER),
        AutoModel.from_pretrained(ENCODER),
    )
    means = torch.cat(
        [model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in texts]
    ).detach()
    got = embed(ENCODER, torch.device("cpu"), texts)
    torch.testing.assert_close(torch.tensor(got), torch.nn.functional.normalize(means), atol=1e-5, rtol=0)
    assert farthest_point(got, 2)[1] == PLANS.index("Bake a cake.")


@pytest.mark.heavy
def test_a_run_shows_its_strategies(cloned, tmp_path):
    settings = {"algorithm__preset": "strata", "algorithm__candidates": 6, "algorithm__strategy_tokens": 3}
    last = metrics(train(cloned, tmp_path, run__steps=1, sft__steps=0, **settings))[-1]
    assert last["train/episodes"] == 4 * 4 * 4
    assert (
        last["action_tokens"]
        == sum(turn["tokens"] for one in episodes(tmp_path, 1) for turn in one["turns"]) + 16 * last["strategy_tokens"]
    )
    assert all("strategy" in one for one in episodes(tmp_path, 1) + episodes(tmp_path, 1, "eval"))


@pytest.mark.heavy
def test_a_wrong_encoder_is_refused(tiny_model, tmp_path, capsys):
    message = refusal(
        capsys, tiny_model, tmp_path, algorithm__preset="strata", algorithm__encoder=tmp_path / "no" / "where"
    )
    assert "algorithm.encoder is" in message
