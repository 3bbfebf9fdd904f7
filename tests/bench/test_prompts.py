import pytest

from longstride import LongstrideError
from longstride.bench.prompts import random_prompts


def test_random_prompts_are_seeded_distinct_and_of_the_given_length():
    assert sorted(each["prompt"] for each in random_prompts(4, 2, 2, 0, chat=False)) == [[0, 0], [0, 1], [1, 0], [1, 1]]
    with pytest.raises(LongstrideError, match="distinct"):
        random_prompts(5, 2, 2, 0, chat=False)
    chats = random_prompts(3, 9, 2, 0, chat=True)
    assert [len(chat["messages"][0]["content"].split()) for chat in chats] == [9] * 3
    assert chats == random_prompts(3, 9, 2, 0, chat=True) != random_prompts(3, 9, 2, 1, chat=True)
