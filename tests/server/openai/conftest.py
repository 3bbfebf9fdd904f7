import pytest

from tests.server.running import server_thread


@pytest.fixture(scope="module")
def server(folder):
    """A server of a tiny random model, which drafts with n-grams."""
    with server_thread(folder, context_length=128) as running:
        yield running
