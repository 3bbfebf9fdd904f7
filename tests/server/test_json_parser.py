import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.errors import RequestError
from longstride.server import json_parser
from longstride.server.json_parser import MAX_DEPTH, parse_json_body

TRICKY_STRINGS = st.text('"\\[]{},é', max_size=5)


def containers_of(values):
    return st.lists(values) | st.dictionaries(TRICKY_STRINGS, values)


def depth_of(value):
    if isinstance(value, str):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0)


def nest(value, num_levels):
    text = json.dumps(value, ensure_ascii=False).encode()
    return b"[" * num_levels + text + b"]" * num_levels


@settings(max_examples=100)
@given(value=st.recursive(TRICKY_STRINGS, containers_of, max_leaves=8), chunk_bytes=st.integers(1, 9))
def test_depth_is_measured_as_the_parser_would_wherever_the_chunks_end(value, chunk_bytes):
    num_levels_left = MAX_DEPTH - depth_of(value)
    deepest = nest(value, num_levels_left)
    too_deep = nest(value, num_levels_left + 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parser, "CHUNK_BYTES", chunk_bytes)
        assert parse_json_body(deepest) == json.loads(deepest)
        with pytest.raises(RequestError, match="nested"):
            parse_json_body(too_deep)
