"""The translator alone, on a small made-up command."""

import shlex

import pytest

from longstride.cli.compat.command_spec import CommandSpec, OwnFlag
from longstride.cli.compat.reader import ConfigEntry
from longstride.cli.compat.translate import translate_argv
from longstride.config.compat.flags import Arity

COMMAND = CommandSpec(
    flags=[
        OwnFlag(["--context-length", "--max-model-len"], Arity.ONE),
        OwnFlag(["--enforce-eager"], Arity.SWITCH),
        OwnFlag(["--api-key"], Arity.MANY),
        OwnFlag(["--hf-token"], Arity.ONE),
        OwnFlag(["--override-generation-config"], Arity.ONE, is_json=True),
    ],
    positional_names=["MODEL"],
)
CONFIG_FILES = {
    "saved.yaml": [
        ConfigEntry("line 1: ", "--model", ["saved"]),
        ConfigEntry("line 2: ", "--max-model-len", ["5"]),
    ],
}
EXISTING_PATHS = {"folder", "model.gguf"}


def translate(line):
    return translate_argv(
        shlex.split(line), COMMAND, lambda path, errors: CONFIG_FILES[path], EXISTING_PATHS.__contains__
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m", "-- m"),
        ("-m m -c 8k", "--context-length=8k -- m"),
        ("--max_model_len 1 m --max-model-len=2", "--context-length=2 -- m"),
        ("m --enforce-eager=yes", "--enforce-eager -- m"),
        ("m --enforce-eager --no-enforce-eager", "-- m"),
        ("m --api-key a b --api-key c", "--api-key=a --api-key=b --api-key=c -- m"),
        ("m --temp .5", """'--override-generation-config={"temperature": 0.5}' -- m"""),
        ("--config saved.yaml", "--context-length=5 -- saved"),
        ("m -c 7 --config saved.yaml", "--context-length=7 -- m"),
    ],
)
def test_a_line_becomes_canonical_flags_that_translate_to_themselves(line, expected):
    translation = translate(line)
    assert translation.argv == shlex.split(expected)
    assert not translation.errors
    assert translate(expected) == translation


def test_notices_and_errors_are_returned_and_not_printed(capsys, caplog):
    translation = translate("m --page-size 16 --lora-init-without-apply -c 5 --colour red")

    assert translation.argv == ["--context-length=5", "--", "m"]
    [notice] = translation.notices
    assert notice.startswith("--page-size is ignored")
    unsupported, unknown = translation.errors
    assert unsupported.startswith("--lora-init-without-apply is not supported")
    assert unknown.startswith("unknown flag --colour")
    assert "".join(capsys.readouterr()) + caplog.text == ""


@pytest.mark.parametrize(
    "line",
    [
        "--api-key k s3cret",
        "--api-key k other s3cret",
        "--api-key k a/b+s3cret==",
        "--api-key k a/b/s3cret",
        "--api_key k 12345 s3cret -c 5",
        "--api-key k s3cret --config saved.yaml",
        "--api-key k a/s3cret --config saved.yaml",
        "--api-key=k s3cret --config saved.yaml",
        "--hf-token t s3cret --config saved.yaml",
    ],
)
def test_a_word_that_may_be_a_key_is_never_the_model(line):
    translation = translate(line)

    [error] = translation.errors
    assert "may be a key or the model" in error
    assert "s3cret" not in repr(translation)


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key k",
        "--api-key=k m",
        "--api-key k --model m",
        "--api-key k -- m",
        "--api-key k -c 5 m",
        "--api-key k --hf-token t m",
    ],
)
def test_a_model_that_cannot_be_a_key_is_accepted(line):
    translation = translate(line)
    assert not translation.errors
    assert translation.positionals == ["m"]
    assert "--api-key=k" in translation.flags


@pytest.mark.parametrize("model", ["owner/name-1.5B", "owner/name:Q4_K_M", "folder", "folder:Q4_K_M", "model.gguf"])
@pytest.mark.parametrize("keys", [["a"], ["a", "b/c", "d"]])
def test_the_last_word_after_the_keys_is_the_model_if_it_looks_like_one(keys, model):
    translation = translate(f"--api-key {' '.join(keys)} {model} --enforce-eager")

    assert not translation.errors
    assert translation.positionals == [model]
    assert translation.flags == ["--enforce-eager", *(f"--api-key={key}" for key in keys)]


@pytest.mark.parametrize("line", ["m --api-key=a b", "--api-key=a b --model m"])
def test_more_keys_may_follow_a_joined_key_if_the_model_is_given(line):
    translation = translate(line)
    assert not translation.errors
    assert translation.positionals == ["m"]
    assert translation.flags == ["--api-key=a", "--api-key=b"]


def test_a_model_after_a_joined_key_overrides_a_files():
    assert translate("--config saved.yaml --api-key=k owner/name").positionals == ["owner/name"]


def test_two_words_after_a_joined_key_are_refused_if_one_must_be_the_model():
    translation = translate("--api-key=k s3cret s3cret")

    [error] = translation.errors
    assert "stray word after --api-key" in error
    assert "s3cret" not in repr(translation)
