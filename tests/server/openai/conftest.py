import pytest

from longstride import LLM
from tests.server.running import server_thread


@pytest.fixture(scope="module")
def server(folder):
    """A server of a tiny random model, which drafts with n-grams."""
    with server_thread(folder, context_length=128) as running:
        yield running


@pytest.fixture(scope="module")
def llm(folder):
    """The same model through the Python API, which gives the expected outputs."""
    llm = LLM(folder, context_length=128, threads=1)
    yield llm
    llm.close()
