import pytest

from tests.frontend.grammar.harness import new_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """A tokenizer whose markers are added tokens."""
    return new_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def special_tokenizer(tmp_path_factory):
    """A tokenizer whose markers are special tokens."""
    return new_tokenizer(tmp_path_factory.mktemp("tokenizer"), "special")


@pytest.fixture(scope="session", params=["added", "special", "plain"])
def any_tokenizer(request, tmp_path_factory):
    """A tokenizer for each way in which a vocabulary may hold the markers."""
    return new_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)
