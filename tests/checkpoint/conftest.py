import shutil

import pytest

from tests.checkpoint.sources.mock_hub import mock_hub
from tests.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def original_model(tmp_path_factory):
    """The folder of a multimodal hybrid model with a tied LM head. Tests must not change it."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen3_5_multimodal", tie_word_embeddings=True)
    return folder


@pytest.fixture
def model_copy(original_model, tmp_path):
    return shutil.copytree(original_model, tmp_path / "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback, whose files are cached in `tmp_path / "cache"`."""
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        yield server
