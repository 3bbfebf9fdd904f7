import msgspec
import numpy as np

from longstride.checkpoint.source import ModelSource
from longstride.engine.protocol import GrammarSpec, ReasoningState
from longstride.frontend.grammar.factory import MatcherFactory
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.frontend.tool_calling.tools import read_tools
from tests.frontend.agents import EOS, allows_token, xml_call
from tests.frontend.grammar.harness import STRICT_TOOL, VOCAB_SIZE, GrammarHarness, new_tokenizer, next_bitmask


def test_a_serialized_spec_gives_the_same_bitmasks_in_a_factory_of_its_own(tmp_path):
    harness = GrammarHarness(new_tokenizer(tmp_path), "xml")
    request = {
        "state": ReasoningState.UNDECIDED,
        "tools": read_tools([STRICT_TOOL]),
        "budget": 3,
        "json_schema": {"type": "array"},
    }
    local_matcher = harness.new_matcher(**request)

    message = msgspec.msgpack.encode(harness.compile(**request))
    spec = msgspec.msgpack.decode(message, type=GrammarSpec)
    remote_factory = MatcherFactory(Tokenizer(ModelSource(tmp_path)), VOCAB_SIZE)
    remote_matcher = remote_factory.grammar_matcher(spec, stop_tokens=[EOS])

    call = xml_call("trip", note="", code="07", mode="1", place={"x": 1})
    for token in [*harness.encode(f"<think>aaa</think>{call}"), EOS]:
        bitmask = next_bitmask(remote_matcher)
        assert allows_token(bitmask, token)
        assert np.array_equal(bitmask, next_bitmask(local_matcher))
        local_matcher.advance(token)
        remote_matcher.advance(token)
