import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from arl_trainer.algorithms.filters import farthest_point
from arl_trainer.collect.collector import Collector
from arl_trainer.collect.encoder import embed
from arl_trainer.collect.strata import parse_judgment
from arl_trainer.core.records import episodes_of, trained_turns
from arl_trainer.engines.base import Completion
from arl_trainer.training.parts import open_player
from tests.support.runs import episodes, metrics, resolved, train
from tests.trainer.test_methods import refusal

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PLANS = ["Go up first.", "First go up.", "Move up at first.", "Bake a cake.", "Start by going up.", "Up comes first."]


class Planner:
    """An engine that writes PLANS in turn, moves up, and lists the second turn."""

    team_size = 1

    def __init__(self, chat):
        self.chat, self.queue, self.prompts = chat, [], {"strategy": [], "judgment": [], "move": []}

    def submit(self, request):
        prompt = self.chat.decode(request.prompt)
        kind = "strategy" if "Do not act yet" in prompt else "judgment" if "Which actions" in prompt else "move"
        text = {"strategy": PLANS[len(self.prompts[kind]) % len(PLANS)], "judgment": "Useless: [2]", "move": "up"}[kind]
        self.prompts[kind].append(prompt)
        tokens = self.chat.encode_reply(text)
        self.queue.append(Completion(key=request.key, tokens=tokens, logprobs=(0.0,) * len(tokens), version=0))

    def poll(self):
        done, self.queue = self.queue, []
        return done

    def finish(self):
        pass

    def drop_cache(self):
        pass


def collected(ranks, model, what, **changes):
    settings = {"algorithm__preset": "strata", "algorithm__strategies": 2, "algorithm__candidates": 6}
    config, pretrained = resolved(model, rollout__tasks=2, rollout__group_size=3, **settings | changes)
    with open_player(config, pretrained, ranks) as player:
        engine = Planner(player.chat)
        return (
            what(Collector(config=config, ranks=ranks, engine=engine, player=player, model_context=9999)),
            engine.prompts,
            player.chat,
        )


@pytest.mark.heavy
@pytest.mark.parametrize("context", ["window", "history"])
def test_a_step_picks_unlike_strategies_carries_them_and_judges(ranks, tiny_model, context):
    batch, prompts, chat = collected(ranks, tiny_model, lambda one: one.batch(1), rollout__context=context)
    assert (len(prompts["strategy"]), len(prompts["judgment"])) == (12, 12)
    for group in batch.kept:
        typical, odd = (turn.action for turn in group.strategies)
        assert ("up" in typical.lower(), odd) == (True, "Bake a cake.")
        assert [episode.strategy for episode in group.episodes] == [typical] * 3 + [odd] * 3
        assert group.followed == (0, 0, 0, 1, 1, 1)
    for episode in episodes_of(batch.kept):
        assert all(episode.strategy in chat.decode(turn.prompt) for turn in episode.turns)
        assert [turn.flagged for turn in episode.turns] == [place == 1 for place in range(len(episode.turns))]
    assert any(turn.flagged for turn in trained_turns(batch.kept))
    assert not any("Useless" in turn.text for turn in trained_turns(batch.kept))


def test_the_candidates_and_the_judgment_can_be_left_out(ranks, tiny_model):
    batch, prompts, _ = collected(
        ranks, tiny_model, lambda one: one.batch(1), algorithm__filter="none", algorithm__kappa=0
    )
    assert [turn.action for turn in batch.kept[0].strategies] == PLANS[:2]
    assert not prompts["judgment"]


def test_evaluation_writes_a_strategy_first(ranks, tiny_model):
    played, prompts, _ = collected(ranks, tiny_model, Collector.evaluation)
    assert [episode.strategy for episode in played] == (PLANS * 2)[:8]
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
