from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from arl_trainer.core.tokens import TokenTree
from arl_trainer.learner.packing import Layout, distinct_tokens, pack
from tests.support.records import built, packed_alone, prompt_of, reply_of, shard_of, turn

ids = st.lists(st.integers(0, 1), min_size=1, max_size=4)


@st.composite
def episodes(draw):
    """The turns of one tree. Each prompt goes on from the last reply, or starts anew."""
    tree = TokenTree()
    turns = []
    chat = []
    for _ in range(draw(st.integers(1, 4))):
        prompt = (chat if draw(st.booleans()) else []) + draw(ids)
        reply = draw(ids)
        turns.append(turn(prompt, reply, tree))
        chat = prompt + reply
    return turns


steps = st.lists(episodes(), min_size=1, max_size=6).map(lambda lists: [one for turns in lists for one in turns])


def layout_of(pack_tokens, branches=True):
    return Layout(pack_tokens=pack_tokens, branches=branches, replica=0, replicas=1)


def chat_of(tokens, prompt_lengths):
    tree = TokenTree()
    return [turn(tokens[:size], tokens[size : size + 5], tree) for size in prompt_lengths]


@settings(max_examples=150)
@given(steps, st.integers(1, 30), st.booleans())
def test_each_action_token_is_predicted_once_from_exactly_its_own_prefix(turns, budget, branches):
    contexts = {}
    spans = []
    minibatch = packed_alone(turns, layout_of(budget, branches))
    for batch in built(minibatch):
        tokens, ends, positions = batch.tokens.tolist(), batch.ends.tolist(), batch.positions.tolist()
        assert len(tokens) <= budget or positions == list(range(len(tokens)))
        assert branches or all(after in (0, before + 1) for before, after in pairwise(positions))
        for i, label, place in zip(batch.predictors, batch.labels.tolist(), batch.places.tolist(), strict=True):
            visible = [j for j in range(i + 1) if i < ends[j]]
            assert [positions[j] for j in visible] == list(range(len(visible)))
            assert place not in contexts
            contexts[place] = (*(tokens[j] for j in visible), label)
        spans += [batch.places[start:stop].tolist() for start, stop in pairwise(batch.cu_seqlens)]
    want = [prompt_of(one) + reply_of(one)[: n + 1] for one in turns for n in range(len(reply_of(one)))]
    assert [contexts[place] for place in range(len(contexts))] == want
    assert [len(span) for span in sorted(spans)] == [len(reply_of(one)) for one in turns]
    assert (minibatch.num_tokens, minibatch.num_turns) == (len(want), len(turns))


@settings(max_examples=150)
@given(steps)
def test_a_tree_holds_each_distinct_prefix_once_in_sorted_order(turns):
    inputs = [(prompt_of(one) + reply_of(one))[:-1] for one in turns]
    prefixes = sorted({tokens[: length + 1] for tokens in inputs for length in range(len(tokens))})
    (batch,) = built(packed_alone(turns, layout_of(9999)))
    assert batch.tokens.tolist() == [prefix[-1] for prefix in prefixes]
    assert distinct_tokens(shard_of(turns), np.arange(len(turns)), layout_of(9999)) == len(prefixes)


def test_without_branches_only_a_growing_chat_is_merged():
    group = [turn(range(200), [first] * 32) for first in range(8)]
    chat = chat_of(range(300, 340), (10, 20, 30))
    for branches, want in ((True, 200 + 8 * 31 + 34), (False, 8 * 231 + 34)):
        assert [len(batch.tokens) for batch in built(packed_alone(group + chat, layout_of(9999, branches)))] == [want]


def test_a_chat_longer_than_the_budget_is_still_passed_over_once():
    chat = chat_of(range(200), range(10, 200, 10))
    assert [len(batch.tokens) for batch in built(packed_alone(chat, layout_of(50)))] == [194]


def test_a_tree_splits_between_its_chats():
    turns = [one for first in range(20, 24) for one in chat_of([*range(10), *[first] * 30], (10, 20, 35))]
    assert [len(batch.tokens) for batch in built(packed_alone(turns, layout_of(90)))] == [10 + 2 * 29] * 2


def test_turns_left_out_go_through_no_pass_and_stay_in_the_counts():
    shard = shard_of([turn([1, 2, 3], [4, 5]), turn([1, 2], [6, 7, 8]), turn([9], [9])])
    some = pack(shard, np.array([0, 1]), layout_of(99), only=np.array([1]))
    assert [(batch.tokens.tolist(), batch.places.tolist()) for batch in built(some)] == [([1, 2, 6, 7], [2, 3, 4])]
    assert (some.num_tokens, some.num_turns, some.distinct_tokens) == (5, 2, 4)
    none = pack(shard, np.array([2]), layout_of(99), only=np.array([], np.int64))
    assert [len(batch.labels) for batch in built(none)] == [0]
    assert (none.num_tokens, none.num_turns, none.distinct_tokens) == (1, 1, 0)
