import json

import pytest

from longstride import LongstrideError
from longstride.bench.prompts import random_prompts, read_prompts


def asked(text):
    return {"messages": [{"role": "user", "content": text}]}


TEXT = "caf\u00e9\u2028\r\n, ]"
RECORDS = [{"id": 1, "prompt": TEXT}, {"Question": "why?", "answer": "so"}, asked("hello"), {"prompt": [0, 5]}]
PROMPTS = [{"prompt": TEXT}, asked("why?"), asked("hello"), {"prompt": [0, 5]}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tmp_path):
    def run(data, chat=None):
        (tmp_path / "data.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(tmp_path / "data.jsonl", chat=chat)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_is_read_as_people_save_it(read, encoding):
    for text in (
        "\n".join(LINES),
        "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
        "\r".join(LINES),
        "\n\ufeff".join(LINES),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2) + "\n",
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ):
        assert read(text.encode(encoding)) == PROMPTS


def test_the_route_can_be_chosen_for_text(read):
    assert read("\n".join(LINES[:2]), chat=True) == [asked(TEXT), asked("why?")]
    assert read("\n".join(LINES[:2]), chat=False) == [{"prompt": TEXT}, {"prompt": "why?"}]
    for chat, complaint in [(False, "line 3 has messages"), (True, "line 4 has token ids")]:
        with pytest.raises(LongstrideError, match=complaint):
            read("\n".join(LINES), chat)


def test_a_conversations_last_answer_is_left_for_the_server(read):
    turns = [*asked("hello")["messages"], {"role": "assistant", "content": "hi"}]
    assert read(json.dumps({"messages": turns * 2})) == [{"messages": [*turns, turns[0]]}]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "a"', "is not JSON"),
        (b"{'prompt': 'a'}", "is not JSON"),
        (b'{"prompt": "caf\xe9"}', "is not UTF-8"),
        (b'"hello"', "is not an object"),
        (b'{"text": "a"}', r"needs a prompt.*\['text'\]"),
        (b'{"prompt": ""}', "needs a prompt"),
        (b'{"question": 7}', "has 7 as its question"),
        (b'{"messages": "a"}', 'has "a" as its messages'),
    ],
)
def test_a_bad_line_is_named(read, line, complaint):
    with pytest.raises(LongstrideError, match=f"data.jsonl: line 3 {complaint}"):
        read(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')


def test_other_faults_of_a_file(read, tmp_path):
    with pytest.raises(LongstrideError, match="line 3 needs a prompt"):
        read('[\n{"prompt": "a"},\n{}\n]')
    with pytest.raises(LongstrideError, match="is empty"):
        read("\n")
    with pytest.raises(LongstrideError, match="cannot read"):
        read_prompts(tmp_path / "absent", chat=None)


def test_random_prompts_are_seeded_distinct_and_of_the_given_length():
    assert sorted(each["prompt"] for each in random_prompts(4, 2, 2, 0, chat=False)) == [[0, 0], [0, 1], [1, 0], [1, 1]]
    with pytest.raises(LongstrideError, match="distinct"):
        random_prompts(5, 2, 2, 0, chat=False)
    chats = random_prompts(3, 9, 2, 0, chat=True)
    assert [len(chat["messages"][0]["content"].split()) for chat in chats] == [9] * 3
    assert chats == random_prompts(3, 9, 2, 0, chat=True) != random_prompts(3, 9, 2, 1, chat=True)
