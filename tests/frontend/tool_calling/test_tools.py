import pytest

from longstride.errors import RequestError
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import tool


def test_a_tool_of_another_type_is_refused():
    with pytest.raises(RequestError, match=r"tools\[1\] has the type 'web_search'"):
        read_tools([tool("next_tide"), {"type": "web_search"}])
