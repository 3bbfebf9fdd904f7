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
OLD_YARN = {"type" if key == "rope_type" else key: value for key, value in YARN.items()}


@pytest.mark.parametrize(
    ("stored", "changes", "meant"),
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
def test_a_rope_override_takes_effect_in_either_spelling_at_either_level(tmp_path, stored, changes, meant):
    edit_json(tmp_path / "config.json", **stored, max_position_embeddings=64)
    files = ModelFiles(str(tmp_path), EngineOptions(json_model_override_args=changes))
    rope = read_rope(ModelConfig.read(files), 32)
    expected = read_rope(ModelConfig({"rope_parameters": meant, "max_position_embeddings": 64}), 32)
    assert (rope.frequencies.tolist(), *rope[1:]) == (expected.frequencies.tolist(), *expected[1:])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    edit_json(folder / "generation_config.json", do_sample=False, top_k=3)
    return folder


def answer(folder, variables=None, **options):
    params = SamplingParams(seed=1, max_tokens=6, logprobs=0)
    messages = [{"role": "user", "content": "the fox"}]
    return LLM(folder, **SMALL, **options).chat(messages, params, chat_template_kwargs=variables)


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
def test_an_override_is_an_edit(folder, tmp_path, options, file, changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file, **changes)
    assert answer(folder) != answer(folder, **options) == answer(tmp_path)


def test_another_models_tokenizer(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert answer(folder) != answer(folder, tokenizer=save(sentencepiece(), tmp_path)) == answer(tmp_path)


def test_the_models_own_tokenizer_stays_at_hand_for_weights_that_depend_on_it(folder, tmp_path):
    files = ModelFiles(str(folder), EngineOptions(tokenizer_path=str(save(sentencepiece(), tmp_path))))
    assert files.require("tokenizer.json").parent == tmp_path
    assert files.require_own("tokenizer.json").parent == folder


def test_default_template_variables_lie_under_a_requests_own(folder):
    defaults = {"default_chat_template_kwargs": {"lead": " sun"}}
    assert answer(folder, **defaults) == answer(folder, {"lead": " sun"}) != answer(folder)
    assert answer(folder, {"lead": ""}, **defaults) == answer(folder)


def test_a_default_that_cannot_be_honoured_is_refused(folder):
    with pytest.raises(LongstrideError, match="has max_new_tokens"):
        LLM(folder, override_generation_config={"max_new_tokens": 5})
    with pytest.raises(LongstrideError, match=r"^top_p must .* mend its flag"):
        LLM(folder, override_generation_config={"top_p": 1.5})
