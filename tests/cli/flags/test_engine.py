"""The flags that every command with a model has beside the engine's options."""

import os


def test_the_hub_flags_set_its_environment_variables(serve, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")

    serve("m -hft new --offline")

    assert os.environ["HF_TOKEN"] == "new"
    assert os.environ["HF_HUB_OFFLINE"] == "1"
