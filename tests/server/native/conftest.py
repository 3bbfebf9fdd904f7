import pytest

from longstride import LLM


@pytest.fixture
def http(one_slot):
    return one_slot.http


@pytest.fixture(scope="module")
def llm(folder):
    """The server's model through the Python API, which gives the expected outputs."""
    llm = LLM(folder, context_length=128, threads=1)
    yield llm
    llm.close()
