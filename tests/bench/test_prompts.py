"""The random prompts of a load test."""

import pytest

from longstride import LongstrideError
from longstride.bench.prompts import random_prompts


def test_prompts_are_distinct_even_if_few_are_possible():
    prompts = random_prompts(4, length=2, vocab_size=2, seed=0, chat=False)
    token_ids = sorted(prompt["prompt"] for prompt in prompts)
    assert token_ids == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_more_prompts_than_are_possible_are_refused():
    with pytest.raises(LongstrideError, match="distinct"):
        random_prompts(5, length=2, vocab_size=2, seed=0, chat=False)


def test_chats_have_a_word_for_each_token_and_depend_on_the_seed():
    def new_chats(seed):
        return random_prompts(3, length=9, vocab_size=2, seed=seed, chat=True)

    chats = new_chats(seed=0)
    assert len(chats) == 3
    for chat in chats:
        [message] = chat["messages"]
        assert len(message["content"].split()) == 9

    assert chats == new_chats(seed=0)
    assert chats != new_chats(seed=1)
