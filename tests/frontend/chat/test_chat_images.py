"""A chat's images reach the prompt in their places, and nothing that a client types becomes one."""

import pytest
from transformers import AutoTokenizer

from longstride.checkpoint.source import ModelSource
from longstride.errors import PromptTooLongError, RequestError
from longstride.frontend.chat.renderer import ChatRenderer
from longstride.frontend.chat.request import Chat
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.tokenization.tokenizer import Tokenizer
from tests.frontend.chat.messages import message, text_parts
from tests.frontend.images.pictures import image_part, new_processor, noise, write_processor
from tests.frontend.vocabularies import TEMPLATE

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"

# Like SmolVLM's, it reads only lists of parts. Like Qwen's, it numbers the images and refuses one in a system message.
PARTS_TEMPLATE = (
    "{% set count = namespace(images=0) %}{% for m in messages %}<|turn|>{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{% set count.images = count.images + 1 %}#{{ count.images }}" + PLACEHOLDER + "{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endfor %}"
)
BAD_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def image(num_tokens):
    return image_part(noise(32 * num_tokens, 32))


def shown(num_tokens):
    return PLACEHOLDER.replace("<|image_pad|>", "<|image_pad|>" * num_tokens)


class Renderer:
    def __init__(self, folder, template_text=PARTS_TEMPLATE, **options):
        self.image_token_id = write_processor(folder, "qwen3_5", chat_template=template_text)
        processor = new_processor(folder, "qwen3_5", self.image_token_id, image_min_tokens=1, **options)
        source = ModelSource(folder)
        self.tokenizer = Tokenizer(source)
        template = ChatTemplate(source, self.tokenizer.named_tokens)
        output_format = OutputFormat.choose(template.text, processor.options)
        self._renderer = ChatRenderer(self.tokenizer, template, output_format, processor.options, processor)

    def render(self, *messages, context_length=None):
        return self._renderer.render(Chat(messages), context_length)

    def text(self, *messages):
        return b"".join(map(self.tokenizer.token_bytes, self.render(*messages).token_ids)).decode()


def test_the_template_writes_the_images_as_it_does_in_transformers(tmp_path):
    renderer = Renderer(tmp_path)
    messages = [
        message("user", [image(2), *text_parts("the fox"), image(3)]),
        message("assistant", text_parts("a dog")),
        message("user", [*text_parts("and "), image(1)]),
    ]
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    as_transformers = [
        each | {"content": [part if "text" in part else {"type": "image"} for part in each["content"]]}
        for each in messages
    ]
    text = oracle.apply_chat_template(as_transformers, tokenize=False)
    expected = text.replace(PLACEHOLDER, "{}").format(shown(2), shown(3), shown(1))

    prompt = renderer.render(*messages)
    assert prompt.token_ids == oracle.encode(expected, add_special_tokens=False)
    assert [each.num_tokens for each in prompt.images] == [2, 3, 1]


def test_a_template_that_reads_only_parts_still_shows_a_string(tmp_path):
    assert Renderer(tmp_path).text(message("user", "the fox")) == "<|turn|>user:the fox"


@pytest.mark.parametrize(("template", "role"), [(TEMPLATE, "user"), (PARTS_TEMPLATE, "system")])
def test_an_image_that_the_template_would_not_write_goes_into_the_text(tmp_path, template, role):
    assert f"a{shown(2)}b" in Renderer(tmp_path, template).text(message(role, ["a", image(2), "b"]))


def test_an_image_that_the_template_drops_is_an_error(tmp_path):
    renderer = Renderer(tmp_path, "{{ messages[-1].content }}")
    with pytest.raises(RequestError, match="0 image tokens for 1 images"):
        renderer.render(message("user", [image(1)]), message("user", "a"))


@pytest.mark.parametrize("template", [TEMPLATE, PARTS_TEMPLATE])
def test_a_typed_image_token_is_text(tmp_path, template):
    renderer = Renderer(tmp_path, template)
    messages = [message("user", [PLACEHOLDER, image(2), "<|image", "_pad|>"]), message("tool", PLACEHOLDER)]
    assert renderer.render(*messages).token_ids.count(renderer.image_token_id) == 2
    assert renderer.text(*messages).count(PLACEHOLDER) == 2


def test_images_follow_their_tool_results_into_the_order_of_the_calls(tmp_path):
    calls = [{"id": name, "function": {"name": "f"}} for name in "ab"]
    prompt = Renderer(tmp_path).render(
        message("assistant", "", tool_calls=calls),
        message("tool", [image(2)], tool_call_id="b"),
        message("tool", [image(1)], tool_call_id="a"),
    )
    assert [each.num_tokens for each in prompt.images] == [1, 2]


def test_past_the_count_the_oldest_images_become_notes_and_are_not_read(tmp_path):
    renderer = Renderer(tmp_path, limit_mm_per_prompt={"image": 2})
    text = renderer.text(message("user", [BAD_IMAGE, image(1)]), message("tool", [image(2), image(3)]))
    assert text.count("An earlier image is left out") == 2
    assert f"#1{shown(2)}#2{shown(3)}" in text

    with pytest.raises(RequestError, match="has 3 images, and --limit-mm-per-prompt allows 2"):
        renderer.render(message("user", [image(1)] * 3))


def test_images_are_dropped_several_at_a_time_so_that_most_turns_extend_the_last_prompt(tmp_path):
    renderer = Renderer(tmp_path, limit_mm_per_prompt={"image": 12})
    turn = message("tool", [image(1)])
    prompts = [renderer.render(*[turn] * num_turns) for num_turns in range(12, 17)]
    assert [len(prompt.images) for prompt in prompts] == [12, 10, 11, 12, 10]
    assert prompts[3].text.startswith(prompts[1].text)

    assert len(renderer.render(turn, message("user", [image(1)] * 12)).images) == 12
    assert len(renderer.render(turn, message("tool", [image(1)] * 13)).images) == 12


def test_a_bad_image_is_refused_by_its_place_unless_a_tool_gave_it(tmp_path):
    renderer = Renderer(tmp_path)
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\]: the image is not a PNG"):
        renderer.render(message("user", ["a", BAD_IMAGE]))
    assert "which is left out: the image is not a PNG" in renderer.text(message("tool", [BAD_IMAGE]))


def test_no_image_is_read_once_the_context_is_full(tmp_path):
    with pytest.raises(PromptTooLongError):
        Renderer(tmp_path).render(message("user", [image(6), image(6), BAD_IMAGE]), context_length=10)
