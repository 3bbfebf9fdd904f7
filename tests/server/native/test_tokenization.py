"""/tokenize and /detokenize take the fields of SGLang, vLLM and llama-server."""

from longstride import SamplingParams
from tests.server.raw_requests import USER_MESSAGE, post_for_json

ONE_TOKEN = SamplingParams(max_tokens=1)


def tokenize(http, **body):
    return http.post("/tokenize", json=body).raise_for_status().json()


def detokenize(http, **body):
    return http.post("/detokenize", json=body).raise_for_status().json()


def test_tokens_match_the_library_and_decode_to_their_text(http, llm):
    text = "the naïve fox"
    token_ids = llm.generate(text, ONE_TOKEN)[0].prompt_token_ids
    assert tokenize(http, prompt=text) == {"tokens": token_ids, "count": len(token_ids), "max_model_len": 512}
    assert tokenize(http, prompt=text, add_special_tokens=False)["tokens"] == token_ids[1:]

    chat_token_ids = llm.chat([USER_MESSAGE], ONE_TOKEN)[0].prompt_token_ids
    assert tokenize(http, messages=[USER_MESSAGE])["tokens"] == chat_token_ids

    assert detokenize(http, tokens=token_ids)["prompt"] == "<s>" + text
    without_bos = detokenize(http, tokens=token_ids, skip_special_tokens=True)
    assert without_bos["text"] == text
    assert without_bos["content"] == text


def test_content_gets_special_tokens_only_on_request(http):
    with_bos = tokenize(http, prompt="the fox")["tokens"]
    without_bos = tokenize(http, prompt="the fox", add_special_tokens=False)["tokens"]
    assert with_bos != without_bos
    assert tokenize(http, content="the fox")["tokens"] == without_bos
    assert tokenize(http, content="the fox", add_special=True)["tokens"] == with_bos


def test_a_truncated_prompt_keeps_its_end(http):
    token_ids = tokenize(http, prompt="the fox")["tokens"]
    assert tokenize(http, prompt="the fox", truncate_prompt_tokens=1)["tokens"] == token_ids[-1:]


def test_pieces_and_token_strings_add_up_to_the_text(http):
    body = tokenize(http, content="the fox", with_pieces=True, return_token_strs=True)
    assert "".join(token["piece"] for token in body["tokens"]) == "the fox"
    assert "".join(body["token_strs"]) == "the fox"


def test_a_chat_has_the_tokens_of_its_chat_completion(agent):
    fields = {
        "messages": [USER_MESSAGE],
        "documents": [{"title": "T", "text": "at 6"}],
        "add_special_tokens": True,
    }
    post_for_json(agent, "/v1/chat/completions", **fields)
    assert tokenize(agent.http, **fields)["tokens"] == agent.director.prompt_ids
    assert "at 6" in agent.director.prompt


def test_a_bad_request_gets_a_400(http):
    assert http.post("/tokenize", json={}).status_code == 400
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
