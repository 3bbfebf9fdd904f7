import pytest

from longstride.config.options import EngineOptions

CLEAN = """\
model: m
api-key: 012345
served-model-name: [3.10, no, on, 1_000, 2026-01-02]
revision: 1e3
enforce-eager: yes
max-model-len: 8k
download-dir:
hf-overrides:
  rope_theta: 1e6
  tie_word_embeddings: no
  name: "7"
"""


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8", name="server.yaml"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return f"--config {tmp_path / name}"

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace(": ", " :   ").replace("\n", "  \n\n"), "utf-8"),
        (CLEAN.replace("012345", "012345\xa0"), "utf-8"),
    ],
)
def test_values_stay_as_typed_however_the_file_is_saved(serve, config, text, encoding):
    served = serve(config(text, encoding))
    assert served.settings.api_keys == ("012345",)
    assert served.settings.model_names == ("3.10", "no", "on", "1_000", "2026-01-02")
    overrides = {"rope_theta": 1e6, "tie_word_embeddings": False, "name": "7"}
    assert served.options == EngineOptions(
        revision="1e3", enforce_eager=True, context_length=8000, json_model_override_args=overrides
    )


@pytest.mark.parametrize("blank", ["", '""', "' '", "null", "~", "[]", "[k, '']", "\n  -", "#s3cret", "&s3cret"])
def test_a_blank_key_is_refused(refuse, config, blank):
    printed = refuse("m " + config(f"port: 1\napi_key: {blank}\n"))
    assert "server.yaml, line 2: --api-key is empty" in printed and "s3cret" not in printed


@pytest.mark.parametrize(
    "text",
    [
        "port: 1\napi-key: s3cret: x",
        "port: 1\napi-key: *s3cret",
        "port: 1\napi-key: !s3cret x",
        "port: 1\napi-key: 's3cret",
        "port: 1\napi-key: @s3cret",
        "port: 1\napi-key: {s3cret}",
        "port: 1\napi-key:\ts3cret",
        "port: 1\napi-key:s3cret\n",
        "port: 1\n api-key: s3cret",
        "host: here\n api-key:s3cret",
        "hf-overrides:\n api-key: s3cret",
        "api-key: s3cret\napi-key: other",
        "max-model-len: 1\ncontext_length: 2",
        "enforce-eager: true\nno-enforce-eager: true",
        "hf-overrides: {a: 1,\n a: 2}",
        "port: 1\nthreads: [1, 2]",
        "port: 1\nconfig: other.yaml",
        "port: 1\n---\napi-key: s3cret",
        "port: 1\nhf-overrides: &a {b: *a}",
    ],
)
def test_a_wrong_line_is_refused_by_its_number_and_not_quoted(refuse, config, text):
    [message] = refuse("m " + config(text)).splitlines()
    _, _, cause = message.partition("server.yaml")
    assert "line" in cause and "2" in cause and "s3cret" not in message


def test_every_wrong_line_is_refused_at_once(refuse, config):
    lines = refuse("m --uds s " + config("enable-lora: true\nport: x\ncolour: red\ndtype: int3")).splitlines()
    assert len(lines) == 5


def test_later_files_and_the_line_override_only_what_they_name(serve, config):
    first = config("api-key: k\ntemp: 0.5\ntop-k: 3\nrepeat-last-n: 9\nthreads: 1", name="first.yaml")
    served = serve(f"m {first} {config('threads: 2')} --temp 1 --repeat-penalty 2")
    defaults = {"temperature": 1, "top_k": 3, "repeat_last_n": 9, "repetition_penalty": 2}
    assert served.options == EngineOptions(threads=2, override_generation_config=defaults)
    assert served.settings.api_keys == ("k",)


def test_a_second_key_is_not_taken_for_the_model(refuse, config):
    printed = refuse(f"{config('model: m')} --api-key k s3cret")
    assert "may be a key or the model" in printed and "s3cret" not in printed
