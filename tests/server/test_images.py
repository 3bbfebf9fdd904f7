"""A picture reaches a random vision model in the same way through every interface."""

import io
import json
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch
import transformers
from PIL import Image

from longstride import LLM, SamplingParams
from longstride.cli import main
from longstride.errors import RequestError
from longstride.frontend.images import processor
from longstride.server.body_limits import MAX_BODY_BYTES
from tests.checkpoints import edit_json, write_checkpoint
from tests.frontend.images.pictures import data_url, image_part, noise, to_base64, write_processor
from tests.frontend.vocabularies import VOCAB_SIZE
from tests.images import MERGE_SIZE, PATCH_SIZE, write_vision_model
from tests.server.running import server_thread

PICTURE = noise(96, 64)
OTHER_PICTURE = noise(96, 64, seed=1)
NUM_IMAGE_TOKENS = 6
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
RAW_PROMPT = f"<|turn|>user: {PLACEHOLDER}fox</s><|turn|>assistant:"
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    write_checkpoint(folder, "qwen3_5_multimodal", vocab_size=VOCAB_SIZE, eos_token_id=2)
    image_token_id = write_processor(folder, "qwen3_5", {"size": {"shortest_edge": 32 * 32}})
    edit_json(folder / "config.json", image_token_id=image_token_id)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with server_thread(folder, context_length=512) as server:
        yield server


@pytest.fixture(scope="module")
def llm(folder):
    with closing(LLM(folder, context_length=512, threads=1)) as llm:
        yield llm


@pytest.fixture
def requests(server, monkeypatch):
    """The requests that the server's engine has been given."""
    requests = []
    add = server.front_end.client.add
    monkeypatch.setattr(server.front_end.client, "add", lambda request: requests.append(request) or add(request))
    return requests


def user(*content):
    return {"role": "user", "content": list(content)}


def text(kind="text"):
    return {"type": kind, "text": "fox"}


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


INPUT_IMAGE = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(PICTURE)}}


def test_every_route_gives_the_engine_the_same_prompt_and_counts_its_image(server, requests):
    chat = {"messages": [user(image_part(PICTURE), text())]}
    responses = {"input": [user(INPUT_IMAGE, text("input_text"))]}
    messages = {"messages": [user(IMAGE_BLOCK, text())]}
    generate = {"text": RAW_PROMPT, "sampling_params": {"max_new_tokens": 1}}
    counts = [
        post(server, CHAT, **chat, max_tokens=1)["usage"]["prompt_tokens"],
        post(server, "/tokenize", **chat)["count"],
        post(server, "/v1/responses", **responses, max_output_tokens=1)["usage"]["input_tokens"],
        post(server, "/v1/responses/input_tokens", **responses)["input_tokens"],
        post(server, "/v1/messages/count_tokens", **messages)["input_tokens"],
        post(server, "/generate", **generate, image_data=data_url(PICTURE))["meta_info"]["prompt_tokens"],
        post(server, "/generate", **generate, image_data=[to_base64(PICTURE)])["meta_info"]["prompt_tokens"],
    ]
    post(server, "/v1/messages", **messages, max_tokens=1)

    expected_text = RAW_PROMPT.replace("<|image_pad|>", "<|image_pad|>" * NUM_IMAGE_TOKENS)
    expected_ids = server.front_end.tokenizer.encode(expected_text)
    assert set(counts) == {len(expected_ids)}
    assert len(requests) == 5
    for request in requests:
        [image] = request.images
        assert list(request.prompt_token_ids) == expected_ids
        assert image.pixels == PICTURE.tobytes()
        assert set(expected_ids[image.start : image.end]) == {server.front_end.info.vision.image_token_id}


def test_a_prompt_may_have_its_images_tokens_already(server, requests):
    pictures = [PICTURE, noise(64, 64)]
    token_ids = post(server, "/tokenize", messages=[user(*map(image_part, pictures))])["tokens"]
    body = {"input_ids": token_ids, "sampling_params": {"max_new_tokens": 1}}
    post(server, "/generate", **body, image_data=[data_url(each) for each in pictures])
    [request] = requests
    assert list(request.prompt_token_ids) == token_ids
    assert [image.pixels for image in request.images] == [each.tobytes() for each in pictures]

    swapped = server.http.post("/generate", json=body | {"image_data": [data_url(each) for each in pictures[::-1]]})
    assert swapped.status_code == 400
    assert "needs 6 image tokens in a row" in swapped.text


def test_a_counted_image_is_not_decoded_again_unless_the_salt_differs(server, monkeypatch):
    decode = Mock(wraps=processor.decode_image)
    monkeypatch.setattr(processor, "decode_image", decode)
    messages = [user(IMAGE_BLOCK)]
    post(server, "/v1/messages/count_tokens", messages=messages, cache_salt="a")
    post(server, "/v1/messages", messages=messages, cache_salt="a", max_tokens=1)
    post(server, "/v1/responses/input_tokens", input=[user(INPUT_IMAGE)], cache_salt="a")
    post(server, "/tokenize", messages=[user(image_part(PICTURE))], cache_salt="a")
    assert decode.call_count == 1

    post(server, "/v1/messages/count_tokens", messages=messages, cache_salt="b")
    assert decode.call_count == 2


def test_a_photo_is_scaled_so_that_a_short_context_has_room_for_the_question(server):
    messages = [user(image_part(Image.new("RGB", (1024, 512))), text())]
    assert 300 < post(server, CHAT, messages=messages, max_tokens=1)["usage"]["prompt_tokens"] < 420


def test_a_tools_image_reaches_the_engine_through_each_api(server, requests):
    post(server, CHAT, messages=[{"role": "tool", "content": [image_part(PICTURE)]}], max_tokens=1)
    output = {"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]}
    post(server, "/v1/responses", input=[output], max_output_tokens=1)
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE_BLOCK], "is_error": True}
    post(server, "/v1/messages", messages=[user(result)], max_tokens=1)

    assert [[image.pixels for image in request.images] for request in requests] == [[PICTURE.tobytes()]] * 3


def test_a_documents_image_and_a_computers_screenshot_reach_the_engine(server, requests):
    document = {"type": "document", "source": {"type": "content", "content": [text(), IMAGE_BLOCK, text()]}}
    for block in (document, {"type": "tool_result", "tool_use_id": "a", "content": [document]}):
        post(server, "/v1/messages", messages=[user(block)], max_tokens=1)
    screenshot = {"type": "computer_screenshot", "image_url": data_url(PICTURE)}
    output = {"type": "computer_call_output", "call_id": "a", "output": screenshot, "status": "completed"}
    post(server, "/v1/responses", input=[output], max_output_tokens=1)

    assert [[image.pixels for image in request.images] for request in requests] == [[PICTURE.tobytes()]] * 3
    prompts = [b"".join(map(server.front_end.tokenizer.token_bytes, each.prompt_token_ids)) for each in requests]
    assert b"<document>\nfox\n<|vision_start|>" in prompts[0]
    assert b"<|vision_end|>\nfox\n</document>" in prompts[1]
    assert b'<|vision_end|>{"status": "completed"}' in prompts[2]


def test_each_prompt_of_a_batch_has_its_own_images(server, requests):
    image_data = [data_url(PICTURE), None, [data_url(OTHER_PICTURE), data_url(PICTURE)]]
    texts = [RAW_PROMPT, "fox", RAW_PROMPT * 2]
    post(server, "/generate", text=texts, image_data=image_data, sampling_params={"max_new_tokens": 1})

    pixels = [[image.pixels for image in request.images] for request in requests]
    assert pixels == [[PICTURE.tobytes()], [], [OTHER_PICTURE.tobytes(), PICTURE.tobytes()]]


def test_glm_gives_the_logprobs_of_transformers_through_a_route(tmp_path):
    image_token_id = write_processor(tmp_path, "glm4v", {"size": {"shortest_edge": 2, "longest_edge": 2 * 64 * 64}})
    model = write_vision_model(tmp_path, "glm4v", vocab_size=VOCAB_SIZE, image_token_id=image_token_id)
    messages = [user(image_part(PICTURE), text())]
    with server_thread(tmp_path, context_length=256) as server:
        token_ids = post(server, "/tokenize", messages=messages)["tokens"]
        reply = post(server, CHAT, messages=messages, max_tokens=1, temperature=0, logprobs=True, top_logprobs=3)
        decoded = b"".join(map(server.front_end.tokenizer.token_bytes, token_ids)).decode()

    oracle = transformers.Glm4vImageProcessorPil.from_pretrained(tmp_path, patch_size=PATCH_SIZE)
    inputs = oracle(PICTURE, return_tensors="pt")
    num_image_tokens = inputs["image_grid_thw"].prod().item() // MERGE_SIZE**2
    assert f"<|begin_of_image|>{'<|image|>' * num_image_tokens}<|end_of_image|>fox" in decoded

    input_ids = torch.tensor([token_ids])
    logits = model(input_ids, mm_token_type_ids=(input_ids == image_token_id).int(), **inputs).logits[0, -1]
    logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    assert logprobs == pytest.approx(logits.log_softmax(-1).topk(3).values.tolist(), abs=2e-4)


def test_a_body_may_be_larger_than_for_a_text_model(server):
    body = json.dumps({"prompt": "fox"}).encode().ljust(MAX_BODY_BYTES + 1)
    assert server.http.post("/tokenize", content=body, headers={"content-type": "application/json"}).status_code == 200


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"messages": [user({"type": "image_url", "image_url": {}})]}, "must be a URL"),
        (CHAT, {"messages": [user({"type": "image_url", "image_url": "a.png"})]}, "--allowed-local-media-path"),
        (CHAT, {"messages": [user({"type": "video_url", "video_url": {}})]}, "no video, audio"),
        (CHAT, {"messages": [user({"type": "input_audio", "input_audio": {}})]}, "no video, audio"),
        (CHAT, {"messages": [{"role": "assistant", "content": [image_part(PICTURE)]}]}, "not supported here"),
        ("/v1/responses", {"input": [user({"type": "input_image", "file_id": "a"})]}, "stores no files"),
        ("/v1/messages", {"messages": [user(IMAGE_BLOCK | {"source": {"type": "base64", "data": "AAAA"}})]}, "PNG"),
        ("/generate", {"text": "fox", "image_data": data_url(PICTURE)}, "0 image tokens for 1 images"),
        ("/generate", {"text": RAW_PROMPT, "video_data": "a.mp4"}, "no video, audio"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, route, body, cause):
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert cause in response.text


def test_the_library_takes_an_image_in_each_form(llm, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    parts = [
        image_part(PICTURE),
        {"type": "image_pil", "image_pil": PICTURE},
        {"type": "image", "image": tmp_path / "a.png"},
    ]
    results = llm.chat([[user(part, text())] for part in parts], GREEDY)
    results += llm.generate({"prompt": RAW_PROMPT, "multi_modal_data": {"image": PICTURE}}, GREEDY)
    [other] = llm.generate([{"prompt": RAW_PROMPT, "multi_modal_data": {"image": [OTHER_PICTURE]}}], GREEDY)

    assert results == [results[0]] * 4
    assert other.outputs[0].logprobs != results[0].outputs[0].logprobs
    with pytest.raises(RequestError, match="video and audio"):
        llm.generate({"prompt": RAW_PROMPT, "multi_modal_data": {"video": PICTURE}})


def test_the_terminal_adds_a_file_to_the_next_message(folder, llm, tmp_path, monkeypatch, capsys):
    PICTURE.save(tmp_path / "a b.png")
    params = SamplingParams(temperature=0, max_tokens=12)
    with_image, without = llm.chat([[user(image_part(PICTURE), text())], [user(text())]], params)
    assert with_image.outputs[0].text != without.outputs[0].text

    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image '{tmp_path}/a b.png'\nfox\n/clear\nfox\n"))
    flags = ["--temperature", "0", "--max-tokens", "12", "--context-length", "512", "--threads", "1"]
    assert main(["chat", str(folder), *flags]) == 0
    assert capsys.readouterr().out == f"{with_image.outputs[0].text}\n{without.outputs[0].text}\n"
