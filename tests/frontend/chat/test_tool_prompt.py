from longstride.frontend.chat.messages import normalize_messages
from longstride.frontend.chat.tool_prompt import adapt_tool_history
from tests.frontend.agents import format_calls
from tests.frontend.chat.messages import message

CORK_CALL = {"id": "Cork", "function": {"name": "next_tide", "arguments": {"port": "Cork"}}}
COBH_CALL = {"id": "Cobh", "function": {"name": "next_tide", "arguments": {"port": "Cobh"}}}
CORK_RESULT = message("tool", "6:00", tool_call_id="Cork")
COBH_RESULT = message("tool", "6:10", tool_call_id="Cobh")
HISTORY = [message("assistant", "Now.", tool_calls=[CORK_CALL, COBH_CALL]), CORK_RESULT, COBH_RESULT]


def adapt(tool_format):
    return adapt_tool_history(normalize_messages(HISTORY, part_separator=""), tool_format)


def test_granite_gets_earlier_calls_as_content():
    calls = format_calls("granite", ("next_tide", {"port": "Cork"}), ("next_tide", {"port": "Cobh"}))
    assert adapt("granite") == [message("assistant", f"Now.\n{calls}"), CORK_RESULT, COBH_RESULT]


def test_llama_gets_one_call_a_message_with_its_result_after_it():
    assert adapt("llama3") == [
        message("assistant", "Now."),
        message("assistant", "", tool_calls=[CORK_CALL]),
        CORK_RESULT,
        message("assistant", "", tool_calls=[COBH_CALL]),
        COBH_RESULT,
    ]
