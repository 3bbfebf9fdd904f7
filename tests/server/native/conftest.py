import pytest


@pytest.fixture
def http(one_slot):
    return one_slot.http
