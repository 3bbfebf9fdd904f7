import json

import pytest

from longstride import LongstrideError
from longstride.frontend.datasets.prompt_files import FlagNames, read_prompts


def chat_of(text):
    return {"messages": [{"role": "user", "content": text}]}


FLAGS = FlagNames(file="--file", chat="--style")
TEXT = "caf\u00e9\u2028\r\n, ]"
RECORDS = [{"id": 1, "prompt": TEXT}, {"Question": "why?", "answer": "so"}, chat_of("hello"), {"prompt": [0, 5]}]
PROMPTS = [{"prompt": TEXT}, chat_of("why?"), chat_of("hello"), {"prompt": [0, 5]}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSON_LINES = "\n".join(LINES)


@pytest.fixture
def read(tmp_path):
    """Returns a function that saves bytes or a text, and reads the file's prompts."""

    def save_and_read(data, *, chat=None, name="data.jsonl"):
        file = tmp_path / name
        file.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(file, chat=chat, flags=FLAGS)

    return save_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_is_read_as_people_save_it(read, encoding):
    for text in (
        JSON_LINES,
        "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
        "\r".join(LINES),
        "\n\ufeff".join(LINES),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2) + "\n",
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ):
        assert read(text.encode(encoding)) == PROMPTS


def test_chat_or_completion_can_be_chosen_for_text_alone(read):
    only_text = "\n".join(LINES[:2])
    assert read(only_text, chat=True) == [chat_of(TEXT), chat_of("why?")]
    assert read(only_text, chat=False) == [{"prompt": TEXT}, {"prompt": "why?"}]

    with pytest.raises(LongstrideError, match="line 3 has messages"):
        read(JSON_LINES, chat=False)
    with pytest.raises(LongstrideError, match="line 4 has token ids"):
        read(JSON_LINES, chat=True)


def test_a_conversations_last_reply_is_left_to_the_model(read):
    question = {"role": "user", "content": "hello"}
    reply = {"role": "assistant", "content": "hi"}
    record = json.dumps({"messages": [question, reply, question, reply]})
    assert read(record) == [{"messages": [question, reply, question]}]


@pytest.mark.parametrize(
    ("line", "cause"),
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
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(LongstrideError, match=f"data.jsonl: line 3 {cause}"):
        read(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')


def test_a_bad_item_of_an_array_is_named_by_its_line(read):
    with pytest.raises(LongstrideError, match="line 3 needs a prompt"):
        read('[\n{"prompt": "a"},\n{}\n]')


def test_an_empty_or_missing_file_is_refused(read, tmp_path):
    with pytest.raises(LongstrideError, match="is empty"):
        read("\n")
    with pytest.raises(LongstrideError, match="cannot read"):
        read_prompts(tmp_path / "absent", chat=None, flags=FLAGS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_text_has_a_question_a_line(read, encoding):
    lines = ["[easy] Why?", "{x | x > 1} is caf\u00e9?", '"Yes", he said']
    text = "\r\n \r\n".join(lines) + " \r\n\x1a"
    data = text.encode(encoding)
    assert read(data, name="data.txt") == [chat_of(line) for line in lines]
    assert read(data, chat=False, name="data") == [{"prompt": line} for line in lines]


def test_json_is_read_whatever_the_files_name(read):
    assert read(JSON_LINES, name="data.txt") == PROMPTS
    assert read(json.dumps(RECORDS, indent=2), name="data") == PROMPTS


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        ("My prompts\n" + LINES[1], "data.txt", "line 1 is not JSON"),
        ('["a", "b"]', "data.txt", "line 1 is not an object"),
        ("id,prompt\n1,Why?", "data.CSV", "tables are not read"),
        (b"PK\3\4\0\0", "data.zip", "line 1 is not text"),
        (" \n", "data.txt", "is empty"),
    ],
)
def test_what_is_not_plain_text_is_not_taken_for_it(read, data, name, cause):
    with pytest.raises(LongstrideError, match=cause):
        read(data, name=name)
