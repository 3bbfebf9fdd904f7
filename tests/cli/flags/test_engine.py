"""The flags that every command with a model has beside the engine's options."""

import os


def test_the_hub_flags_set_its_environment_variables(serve, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")

    serve("m -hft new --offline")

    assert os.environ["HF_TOKEN"] == "new"
    assert os.environ["HF_HUB_OFFLINE"] == "1"


def test_the_image_flags_take_vllms_forms(serve):
    options = serve("m --allowed-media-domains a.test b.test --limit-mm-per-prompt.image 3").options
    assert list(options.allowed_media_domains) == ["a.test", "b.test"]
    assert options.max_images == 3
    assert serve("m --limit-mm-per-prompt image=2,video=0").options.max_images == 2
