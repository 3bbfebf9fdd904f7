"""A --config file gives flags as they were typed, and its errors name a line without quoting it."""

import pytest

from longstride.config.options import EngineOptions

SAMPLE = """\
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
def config_flag(tmp_path):
    """Saves a file, and returns the --config flag that names it."""

    def write(text, encoding="utf-8", name="server.yaml"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return f"--config {tmp_path / name}"

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SAMPLE, "utf-8"),
        (SAMPLE.replace("\n", "\r\n"), "utf-8-sig"),
        (SAMPLE.replace("\n", "\r\n"), "utf-16"),
        (SAMPLE.replace(": ", " :   ").replace("\n", "  \n\n"), "utf-8"),
        (SAMPLE.replace("012345", "012345\xa0"), "utf-8"),
    ],
)
def test_values_stay_as_typed_however_the_file_is_saved(serve, config_flag, text, encoding):
    served = serve(config_flag(text, encoding))
    assert served.settings.api_keys == ("012345",)
    assert served.settings.model_names == ("3.10", "no", "on", "1_000", "2026-01-02")
    overrides = {"rope_theta": 1e6, "tie_word_embeddings": False, "name": "7"}
    assert served.options == EngineOptions(
        revision="1e3",
        enforce_eager=True,
        context_length=8000,
        json_model_override_args=overrides,
    )


@pytest.mark.parametrize("blank", ["", '""', "' '", "null", "~", "[]", "[k, '']", "\n  -", "#s3cret", "&s3cret"])
def test_a_blank_key_is_refused(serve_error, config_flag, blank):
    printed = serve_error("m " + config_flag(f"port: 1\napi_key: {blank}\n"))
    assert "server.yaml, line 2: --api-key is empty" in printed
    assert "s3cret" not in printed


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
def test_a_wrong_line_is_refused_by_its_number_and_not_quoted(serve_error, config_flag, text):
    [message] = serve_error("m " + config_flag(text)).splitlines()
    _, _, cause = message.partition("server.yaml")
    assert "line" in cause
    assert "2" in cause
    assert "s3cret" not in message


def test_every_wrong_line_is_refused_at_once(serve_error, config_flag):
    flag = config_flag("lora-init-without-apply: true\nport: x\ncolour: red\ndtype: int3")
    messages = serve_error(f"m --uds s {flag}").splitlines()
    assert len(messages) == 5


def test_later_files_and_the_line_override_only_what_they_name(serve, config_flag):
    first = config_flag("api-key: k\ntemp: 0.5\ntop-k: 3\nrepeat-last-n: 9\nthreads: 1", name="first.yaml")
    second = config_flag("threads: 2")

    served = serve(f"m {first} {second} --temp 1 --repeat-penalty 2")

    defaults = {"temperature": 1, "top_k": 3, "repeat_last_n": 9, "repetition_penalty": 2}
    assert served.options == EngineOptions(threads=2, override_generation_config=defaults)
    assert served.settings.api_keys == ("k",)


def test_a_second_key_is_not_taken_for_the_model(serve_error, config_flag):
    printed = serve_error(f"{config_flag('model: m')} --api-key k s3cret")
    assert "may be a key or the model" in printed
    assert "s3cret" not in printed


def test_the_line_overrides_a_files_model_switches_and_lists(parse_generate, config_flag):
    flag = config_flag(
        "model: m\nmax_model_len: 8k\nthreads: 3\nenforce-eager: true\nenable-prefix-caching: false\ntp: 1\n"
        "cudagraph-capture-sizes: [1, 2]\nspeculative-config: {method: ngram}\n",
        encoding="utf-8-sig",
    )
    saved = {"context_length": 8000, "disable_radix_cache": True, "speculative_algorithm": "NGRAM"}

    from_file = EngineOptions(**saved, threads=3, enforce_eager=True, cudagraph_capture_sizes=[1, 2])
    assert parse_generate(f"text {flag}") == ("m", from_file)

    line = f"other text --threads 2 {flag} --no-enforce-eager --cudagraph-capture-sizes 4"
    overridden = EngineOptions(**saved, threads=2, cudagraph_capture_sizes=[4])
    assert parse_generate(line) == ("other", overridden)
