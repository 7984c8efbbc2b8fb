"""The token tree, against plain lists."""

import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from arl_trainer.core.tokens import ROOT, TokenTree, without_other_turns

ids = st.lists(st.integers(0, 2), min_size=1, max_size=4)
# Each turn goes on from an earlier one, or from the root, with more of a prompt and then a reply.
plans = st.lists(st.tuples(st.integers(0, 99), ids, ids), min_size=1, max_size=10)


def grown(plan):
    """Return the tree's turns, and each one's prompt and reply as lists."""
    tree = TokenTree()
    turns = []
    lists = []
    for choice, more, reply in plan:
        earlier = choice % (len(turns) + 1) - 1
        parent = turns[earlier].reply_node if earlier >= 0 else ROOT
        before = [*lists[earlier][0], *lists[earlier][1]] if earlier >= 0 else []
        logprobs = [-float(len(turns) + place) for place in range(len(reply))]
        turns.append(tree.add_reply(tree.add(parent, more), reply, logprobs, len(turns)))
        lists.append((before + more, reply))
    return turns, lists


def prefixes(lists):
    whole = [tuple(prompt + reply) for prompt, reply in lists]
    return {tokens[: length + 1] for tokens in whole for length in range(len(tokens))}


def contents(turn):
    return [values.tolist() for values in (turn.prompt, turn.reply, turn.logprobs, turn.versions)]


@settings(max_examples=200)
@given(plans)
def test_a_tree_gives_back_every_turn_and_holds_each_token_once(plan):
    turns, lists = grown(plan)
    assert len(turns[0].tree.ids) == len(prefixes(lists))
    for number, (turn, (prompt, reply)) in enumerate(zip(turns, lists, strict=True)):
        logprobs = [-float(number + place) for place in range(len(reply))]
        assert contents(turn) == [prompt, reply, logprobs, [number] * len(reply)]
        for other, (other_prompt, other_reply) in zip(turns, lists, strict=True):
            assert turn.continues(other) == (prompt[: other.length] == other_prompt + other_reply)


@given(plans, st.data())
def test_some_turns_travel_without_the_others_tokens(plan, data):
    turns, lists = grown(plan)
    chosen = sorted(data.draw(st.sets(st.integers(0, len(turns) - 1), min_size=1)))
    sent = pickle.loads(pickle.dumps(without_other_turns([turns[number] for number in chosen])))
    assert list(map(contents, sent)) == [contents(turns[number]) for number in chosen]
    assert len(sent[0].tree.ids) == len(prefixes([lists[number] for number in chosen]))
    assert len(sent[0].tree.logprobs) == sum(turn.reply_length for turn in sent)


def test_the_prompts_of_a_growing_chat_are_views_of_one_array():
    turns, _ = grown([(number, [1, 2], [0]) for number in range(9)])
    turns[0].tree.trim()
    assert all(np.shares_memory(turn.prompt, turns[-1].prompt) for turn in turns)
