"""Real SmolVLM reads a word in a picture. It downloads 500 MB, so it runs only with LONGSTRIDE_TEST_SMOLVLM=1.

With LLAMA_CPP, the source folder of llama.cpp, it also runs from the files that its converter makes.
"""

import os

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from longstride.checkpoint.source import ModelSource
from longstride.frontend.chat.request import Chat
from tests.checkpoint.formats.gguf.test_llama_cpp import run_tool
from tests.frontend.images.pictures import data_url, image_part, noise, to_base64
from tests.server.anthropic.sdk import anthropic_client
from tests.server.running import server_thread

pytestmark = pytest.mark.skipif(not os.environ.get("LONGSTRIDE_TEST_SMOLVLM"), reason="needs LONGSTRIDE_TEST_SMOLVLM=1")

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in this image?"


@pytest.fixture(scope="module", params=["safetensors", "gguf"])
def server(request, tmp_path_factory):
    model = convert_to_gguf(tmp_path_factory.mktemp("gguf")) if request.param == "gguf" else SMOLVLM
    with server_thread(model, context_length=4096) as server:
        yield server


def convert_to_gguf(folder):
    """Returns the model's file, beside which its mmproj file lies. Both are in Q8_0, as most are published."""
    if not os.environ.get("LLAMA_CPP"):
        pytest.skip("needs LLAMA_CPP")
    source = ModelSource(SMOLVLM)
    files = ("tokenizer.json", "tokenizer_config.json", "chat_template.json", "preprocessor_config.json")
    for file in (*files, "model.safetensors"):
        source.require(file)

    convert = ["convert_hf_to_gguf.py", source.require("config.json").parent, "--outtype", "q8_0"]
    run_tool(*convert, "--outfile", folder / "SmolVLM-Q8_0.gguf")
    run_tool(*convert, "--outfile", folder / "mmproj-SmolVLM-Q8_0.gguf", "--mmproj")
    return folder / "SmolVLM-Q8_0.gguf"


def draw(word):
    """A wide picture has few tiles, and so is quick on a CPU."""
    picture = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(picture).text((400, 100), word, "black", ImageFont.load_default(110), anchor="mm")
    return picture


def test_a_chat_has_the_tokens_and_pixels_of_transformers(server):
    pictures = [noise(1920, 1080), noise(37, 211)]

    def conversation(first, second):
        question = {"type": "text", "text": QUESTION}
        return [
            {"role": "user", "content": [first, question]},
            {"role": "assistant", "content": [{"type": "text", "text": "None."}]},
            {"role": "user", "content": [question, second]},
        ]

    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    oracle = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(SMOLVLM), tokenizer, image_seq_len=64)
    messages = conversation({"type": "image"}, {"type": "image"})
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    expected = oracle(text=text, images=pictures, return_tensors="np")

    prompt = server.front_end.inputs.render_chat(Chat(conversation(*map(image_part, pictures))))
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    for tile, expected_pixels in zip(prompt.images, expected["pixel_values"][0], strict=True):
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
        np.testing.assert_allclose((pixels / 255 - tile.mean) / tile.std, expected_pixels.transpose(1, 2, 0), atol=1e-6)


def test_chat_completions_reads_a_word(server):
    content = [image_part(draw("HARBOR")), {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    reply = server.client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=20)
    assert "harbor" in reply.choices[0].message.content.lower()


def test_responses_reads_a_word(server):
    content = [{"type": "input_image", "image_url": data_url(draw("PENCIL"))}, {"type": "input_text", "text": QUESTION}]
    items = [{"role": "user", "content": content}]
    reply = server.client.responses.create(model="any", input=items, temperature=0, max_output_tokens=20)
    assert "pencil" in reply.output_text.lower()


def test_anthropic_messages_reads_a_word(server):
    source = {"type": "base64", "media_type": "image/png", "data": to_base64(draw("WINTER"))}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}]
    with anthropic_client(server) as client:
        reply = client.messages.create(model="any", messages=messages, max_tokens=20, extra_body={"temperature": 0})
    assert "winter" in reply.content[0].text.lower()
