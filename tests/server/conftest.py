import pytest

from longstride import LLM
from tests.frontend.agents import OutputScripter, write_agent
from tests.frontend.vocabularies import write_model
from tests.server.running import server_thread


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    """The servers' model through the Python API, which gives the expected outputs."""
    with LLM(folder, context_length=128, threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def one_slot(folder):
    """A server with room for one long request, so the next runs only if its pages and slot were freed. Two may wait."""
    with server_thread(
        folder,
        max_running_requests=1,
        max_queued_requests=2,
        context_length=512,
        max_total_tokens=512,
        chunked_prefill_size=64,
    ) as served:
        yield served


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def agent(agent_folder):
    """A server whose model writes what `agent.director` tells it to."""
    with server_thread(agent_folder, context_length=2048, speculative_algorithm="NONE") as served:
        served.director = OutputScripter(served.front_end)
        yield served
