import pytest

from earmark.agents import ToolCall, Usage
from earmark.orchestrator._wire import APIS
from earmark.orchestrator._wire.api import ErrorInReply

START = {"type": "message_start", "message": {"usage": {"input_tokens": 25, "output_tokens": 1}}}
STOP = {"type": "message_stop"}


def delta(**usage):
    return {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}


def assemble(api, *events):
    assembler = APIS[api].assembler()
    for event in events:
        assembler.feed(event)
    return assembler


def test_later_counts_replace_earlier_ones_and_a_null_replaces_nothing():
    stream = assemble("anthropic", START, delta(output_tokens=9), delta(output_tokens=15, input_tokens=None), STOP)
    assert stream.done
    assert APIS["anthropic"].usage(stream.body()) == Usage(25, 15)


def test_the_opening_usage_is_never_taken_for_the_total():
    assert APIS["anthropic"].usage(assemble("anthropic", START, delta(), STOP).body()) is None


@pytest.mark.parametrize(
    ("api", "events"),
    [
        ("anthropic", [START, delta(output_tokens=15)]),
        ("openai", [{"type": "response.in_progress", "response": {"usage": {"input_tokens": 1, "output_tokens": 1}}}]),
        ("openai-chat", [{"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 1}}]),
    ],
)
def test_a_stream_that_ends_before_its_terminal_event_is_not_done(api, events):
    stream = assemble(api, *events)
    stream.end(said_done=False)
    assert not stream.done


@pytest.mark.parametrize("api", APIS)
def test_an_error_event_is_raised(api):
    with pytest.raises(ErrorInReply):
        assemble(api, {"type": "error", "error": {"message": "Overloaded"}})


def test_interleaved_chat_tool_calls_are_put_back_together():
    def piece(index, arguments, name=None):
        opening = {"id": f"id_{name}", "function": {"name": name, "arguments": arguments}}
        call = opening if name else {"function": {"arguments": arguments}}
        return {"choices": [{"delta": {"tool_calls": [{"index": index, **call}]}}]}

    pieces = piece(0, '{"x"', "a"), piece(1, '{"y"', "b"), piece(0, ":1}"), piece(1, ":2}")
    stream = assemble("openai-chat", *pieces, {"choices": [{"finish_reason": "tool_calls"}]})
    calls = APIS["openai-chat"].reply(stream.body()).tool_calls
    assert calls == (ToolCall("id_a", "a", '{"x":1}'), ToolCall("id_b", "b", '{"y":2}'))


@pytest.mark.parametrize(
    ("api", "usage"),
    [
        ("anthropic", {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}),
        ("openai", {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}}),
        (
            "openai-chat",
            {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}},
        ),
    ],
)
def test_cached_tokens_are_counted_once_on_every_api(api, usage):
    assert APIS[api].usage({"usage": usage | {"output_tokens": 5, "completion_tokens": 5}}) == Usage(100, 5, 60, 30)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("prompt", "output"), [(0, 0), (10, -1), (10, None), ("10", 5), (10, 1.5)])
def test_usage_that_cannot_be_right_is_unknown(api, prompt, output):
    usage = {"input_tokens": prompt, "prompt_tokens": prompt, "output_tokens": output, "completion_tokens": output}
    assert APIS[api].usage({"usage": usage}) is None


@pytest.mark.parametrize(
    ("api", "body", "finish"),
    [
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "declined"),
        ("anthropic", {"content": [], "stop_reason": "schema_enforcement_failed"}, "cut_off"),
        (
            "openai",
            {"output": [], "status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
            "declined",
        ),
        ("openai", {"output": [], "status": "incomplete", "incomplete_details": {"reason": "steered"}}, "cut_off"),
        ("openai-chat", {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}, "declined"),
    ],
)
def test_a_reply_that_did_not_finish_is_not_complete(api, body, finish):
    assert APIS[api].reply(body).finish == finish
