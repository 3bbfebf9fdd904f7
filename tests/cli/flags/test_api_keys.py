"""API keys come from flags, files and the environment, and no error shows one."""

import shlex

import pytest

from longstride.cli import main

KEY_VARIABLES = ["LONGSTRIDE_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"]


@pytest.mark.parametrize("variable", KEY_VARIABLES)
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_variable_is_refused(serve_error, monkeypatch, variable, blank):
    monkeypatch.setenv(variable, blank)
    assert f"{variable} is empty" in serve_error("m")


@pytest.mark.parametrize(
    ("variable", "text", "keys"),
    [
        ("VLLM_API_KEY", "red fox", ("red fox",)),
        ("VLLM_API_KEY", " a,b\r\n", ("a,b",)),
        ("LONGSTRIDE_API_KEY", "red fox", ("red fox",)),
        ("LLAMA_API_KEY", 'red fox,"a,b"', ("red fox", "a,b")),
    ],
)
def test_a_variable_gives_keys_unless_a_flag_does(serve, monkeypatch, variable, text, keys):
    monkeypatch.setenv(variable, text)
    assert serve("m").settings.api_keys == keys
    assert serve("m --api-key x y").settings.api_keys == ("x", "y")


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("VLLM_API_KEY", "\ufeffs3cret"),
        ("VLLM_API_KEY", "s3cret\nmore"),
        ("LLAMA_API_KEY", "s3cret,"),
        ("LLAMA_ARG_API_KEY_FILE", "s3cret"),
        ("SGLANG_ADMIN_API_KEY", "s3cret"),
    ],
)
def test_a_wrong_variable_is_named_and_not_shown(serve_error, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    printed = serve_error("m")
    assert variable in printed
    assert "s3cret" not in printed


def test_a_models_folder_may_follow_the_key(serve, monkeypatch, tmp_path):
    (tmp_path / "weights").mkdir()
    monkeypatch.chdir(tmp_path)

    served = serve("--api-key k weights")
    assert served.model == "weights"
    assert served.settings.api_keys == ("k",)


def test_a_key_file_may_have_a_bom_crlf_and_comments(serve, monkeypatch, tmp_path):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbf# ours\r\n red fox \r\n\r\n012345")
    assert serve(f"m --api-key-file {file} --api-key x").settings.api_keys == ("x", "red fox", "012345")

    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(file))
    assert serve("m").settings.api_keys == ("red fox", "012345")


@pytest.mark.parametrize("content", [b"", b" \r\n# none yet\n", "s3cret".encode("utf-16"), b"s3cret\0"])
def test_a_key_file_without_a_usable_key_is_refused_by_name(serve_error, tmp_path, content):
    file = tmp_path / "keys"
    file.write_bytes(content)
    printed = serve_error(f"m --api-key-file {file}")
    assert str(file) in printed
    assert "s3cret" not in printed


@pytest.mark.parametrize(
    "line",
    [
        "serve m --api-kye s3cret",
        "serve --api-kye s3cret s3cret m",
        "serve m --api-kye=s3cret",
        "serve m --api-key:s3cret",
        "serve m --api-key.s3cret",
        "serve m --api-keys3cret",
        "serve m --api-key --s3cret",
        "serve m --api-key s3cret ''",
        "serve m --api-key k -x s3cret",
        "serve m '--api-key s3cret'",
        "serve '--api-key s3cret'",
        "serve --api-key k s3cret m",
        "serve --api-key k s3cret",
        "serve m --admin-api-key s3cret s3cret",
        "serve m --ssl-keyfile-password s3cret",
        "generate m text --api-key s3cret",
        "bench serve --api-key red s3cret",
        "bench serve '--api-key s3cret'",
        "eval gsm8k --api-key ' '",
        "--api-key=s3cret serve m",
    ],
)
def test_a_mistyped_line_is_refused_without_showing_its_key(served, capsys, caplog, line):
    assert main(shlex.split(line)) != 0
    printed = "".join(capsys.readouterr()) + caplog.text
    assert printed.startswith("error: ")
    assert "s3cret" not in printed
    assert not hasattr(served, "model")
