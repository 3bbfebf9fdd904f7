import json

import pytest

from longstride import LongstrideError
from longstride.frontend.prompt_files import Flags, read_prompts

FLAGS = Flags("--file", "--style")


def asked(text):
    return {"messages": [{"role": "user", "content": text}]}


TEXT = "caf\u00e9\u2028\r\n, ]"
RECORDS = [{"id": 1, "prompt": TEXT}, {"Question": "why?", "answer": "so"}, asked("hello"), {"prompt": [0, 5]}]
PROMPTS = [{"prompt": TEXT}, asked("why?"), asked("hello"), {"prompt": [0, 5]}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(tmp_path):
    def run(data, chat=None, name="data.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(tmp_path / name, chat=chat, flags=FLAGS)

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
        read_prompts(tmp_path / "absent", chat=None, flags=FLAGS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_has_a_question_a_line(read, encoding):
    lines = ["[easy] Why?", "{x | x > 1} is caf\u00e9?", '"Yes", he said']
    data = ("\r\n \r\n".join(lines) + " \r\n\x1a").encode(encoding)
    assert read(data, name="data.txt") == [asked(line) for line in lines]
    assert read(data, chat=False, name="data") == [{"prompt": line} for line in lines]


def test_what_is_not_text_is_not_taken_for_it(read):
    assert read("\n".join(LINES), name="data.txt") == read(json.dumps(RECORDS, indent=2), name="data") == PROMPTS
    for data, name, complaint in [
        ("My prompts\n" + LINES[1], "data.txt", "line 1 is not JSON"),
        ('["a", "b"]', "data.txt", "line 1 is not an object"),
        ("id,prompt\n1,Why?", "data.CSV", "tables are not read"),
        (b"PK\3\4\0\0", "data.zip", "line 1 is not text"),
        (" \n", "data.txt", "is empty"),
    ]:
        with pytest.raises(LongstrideError, match=complaint):
            read(data, name=name)
