"""Flags that amend a model's files give what the edited files give."""

import shutil

import pytest

from longstride import LLM, LongstrideError, SamplingParams
from longstride.checkpoint.config import ModelConfig
from longstride.config.options import EngineOptions
from longstride.models.layers.rope import read_rope
from longstride.startup.model_files import ModelFiles
from tests.checkpoints import edit_json
from tests.frontend.vocabularies import save, sentencepiece, write_model

SMALL = {"context_length": 64, "threads": 1, "max_running_requests": 1, "speculative_algorithm": "NONE"}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("stored", "changes", "expected_parameters"),
    [
        ({"text_config": {"rope_parameters": PLAIN}}, {"text_config": {"rope_parameters": YARN}}, PLAIN | YARN),
        ({"text_config": {"rope_parameters": PLAIN}}, {"rope_scaling": OLD_YARN}, PLAIN | YARN),
        ({"rope_parameters": PLAIN}, {"text_config": {"rope_parameters": YARN}}, PLAIN | YARN),
        ({"rope_parameters": PLAIN}, {"rope_theta": 9.0}, PLAIN | {"rope_theta": 9.0}),
        ({"rope_theta": 500.0, "rope_scaling": None}, {"rope_scaling": YARN}, PLAIN | YARN),
        ({"rope_theta": 500.0, "rope_scaling": YARN}, {"rope_parameters": {"factor": 2}}, PLAIN | YARN | {"factor": 2}),
        ({"rope_theta": 500.0, "rope_scaling": YARN}, {"rope_scaling": None}, PLAIN),
    ],
)
def test_a_rope_override_takes_effect_in_either_spelling_at_either_level(
    tmp_path, stored, changes, expected_parameters
):
    edit_json(tmp_path / "config.json", **stored, max_position_embeddings=64)
    files = ModelFiles(str(tmp_path), EngineOptions(json_model_override_args=changes))
    expected_config = ModelConfig({"rope_parameters": expected_parameters, "max_position_embeddings": 64})

    rope = read_rope(ModelConfig.read(files), 32)
    expected = read_rope(expected_config, 32)

    assert rope.inv_freq.tolist() == expected.inv_freq.tolist()
    assert (rope.scale, rope.scaled_max_len) == (expected.scale, expected.scaled_max_len)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    edit_json(folder / "generation_config.json", do_sample=False, top_k=3)
    return folder


def chat_result(folder, template_kwargs=None, **options):
    """Loads the model with these options, and returns its result for one seeded chat."""
    params = SamplingParams(seed=1, max_tokens=6, logprobs=0)
    messages = [{"role": "user", "content": "the fox"}]
    return LLM(folder, **SMALL, **options).chat(messages, params, chat_template_kwargs=template_kwargs)


@pytest.mark.parametrize(
    ("options", "file", "changes"),
    [
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, "config.json", {"rms_norm_eps": 0.5}),
        ({"generation_config": "vllm"}, "generation_config.json", {"do_sample": None, "top_k": None}),
        (
            {"override_generation_config": '{"temperature": 2}'},
            "generation_config.json",
            {"do_sample": True, "temperature": 2},
        ),
    ],
)
def test_an_override_equals_an_edit_of_the_file(folder, tmp_path, options, file, changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file, **changes)

    overridden = chat_result(folder, **options)
    assert overridden == chat_result(tmp_path)
    assert overridden != chat_result(folder)


def test_another_models_tokenizer_equals_a_replaced_file(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    other_model = save(sentencepiece(), tmp_path)

    overridden = chat_result(folder, tokenizer=other_model)
    assert overridden == chat_result(other_model)
    assert overridden != chat_result(folder)


def test_the_models_own_tokenizer_stays_available_for_weights_that_depend_on_it(folder, tmp_path):
    files = ModelFiles(str(folder), EngineOptions(tokenizer_path=str(save(sentencepiece(), tmp_path))))
    assert files.require("tokenizer.json").parent == tmp_path
    assert files.require_beside_weights("tokenizer.json").parent == folder


def test_a_requests_template_kwargs_override_the_defaults(folder):
    defaults = {"default_chat_template_kwargs": {"lead": " sun"}}
    plain = chat_result(folder)
    with_default = chat_result(folder, **defaults)

    assert with_default != plain
    assert with_default == chat_result(folder, {"lead": " sun"})
    assert chat_result(folder, {"lead": ""}, **defaults) == plain


def test_a_default_that_cannot_be_honoured_is_refused(folder):
    with pytest.raises(LongstrideError, match="has max_new_tokens"):
        LLM(folder, override_generation_config={"max_new_tokens": 5})
    with pytest.raises(LongstrideError, match=r"^top_p must .* mend its flag"):
        LLM(folder, override_generation_config={"top_p": 1.5})
