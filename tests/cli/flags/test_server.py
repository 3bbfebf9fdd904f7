"""The server's flags, in any server's spelling, become its settings."""

import pytest

from longstride.server.settings import ServerSettings


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("""--allowed-origins '["https://a", "https://b"]'""", {"allowed_origins": ("https://a", "https://b")}),
        ("--cors-origins https://a,https://b", {"allowed_origins": ("https://a", "https://b")}),
        ("--allowed-hosts [::1] a.example --host ::", {"allowed_hosts": ("[::1]", "a.example"), "host": "::"}),
        (
            "--allowed-methods GET POST --allow-credentials",
            {"allowed_methods": ("GET", "POST"), "allow_credentials": True},
        ),
        ("--enable-log-requests --max-log-len 9", {"enable_log_requests": True, "max_log_len": 9}),
        ("--log-requests=false --no-webui --ui --model-type llm", {}),
        ("--enable-log-requests --no-log-requests", {}),
        ("--no-ui --disable-fastapi-docs", {"webui": False, "disable_fastapi_docs": True}),
        ("--api-prefix /llm --disable-uvicorn-access-log", {"root_path": "/llm", "access_log": False}),
        ("--ssl-cert-file c --ssl-key-file k", {"ssl_certfile": "c", "ssl_keyfile": "k"}),
        ("--otlp-traces-endpoint http://localhost:4318", {"otlp_traces_endpoint": "http://localhost:4318"}),
        (
            "--log-requests --log-requests-level 1",
            {"enable_log_requests": True, "enable_log_outputs": True, "max_log_len": 0},
        ),
    ],
)
def test_flags_of_access_and_logging_are_honoured(serve, caplog, line, settings):
    assert serve(f"m {line}").settings == ServerSettings(model_names=("m",), **settings)
    assert not caplog.messages


def test_llama_servers_unread_variables_get_a_notice(serve, caplog, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "4096")
    assert serve("m").options.context_length is None
    assert "LLAMA_ARG_CTX_SIZE" in caplog.text


def test_names_and_keys_are_lists_that_stop_before_the_model(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "usual")

    served = serve("m --served-model-name a b --api-key x y --max-model-len 1k")
    assert served.settings.model_names == ("a", "b")
    assert served.settings.api_keys == ("x", "y")

    served = serve("--served-model-name a m --max-model-len 1k")
    assert served.model == "m"
    assert served.settings.model_names == ("a",)
    assert served.settings.api_keys == ("usual",)
