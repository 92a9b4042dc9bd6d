from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.agents import (
    Agent,
    Attachment,
    Reply,
    ToolCall,
    ToolResult,
    ToolResults,
    Usage,
    User,
    dump_messages,
    load_messages,
)
from earmark.orchestrator.testing import Say


@given(st.text())
def test_every_kind_of_message_survives(text):
    messages = [
        User(text, (Attachment.from_bytes(b"\x89PNG\x00\xff", "image/png"),)),
        Reply(text, (ToolCall("1", "search", text),), usage=Usage(9, 4, 2, tier="flex"), cost=Decimal("1E-12")),
        ToolResults((ToolResult("1", text, failed=True),)),
        Reply(text, finish="cut_off"),
    ]
    saved = dump_messages(messages)
    assert load_messages(saved) == load_messages(saved.encode()) == messages


def test_parsed_output_and_provider_items_are_left_out():
    reply = Reply("{}", output=object(), items=[{"type": "reasoning"}])
    assert load_messages(dump_messages([reply])) == [Reply("{}")]


def test_badly_decoded_text_can_be_saved():
    (message,) = load_messages(dump_messages([User("caf\udce9.txt")]))
    assert message.text.startswith("caf") and message.text.endswith(".txt")


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ("", "can't be read"),
        ("[]", "not written by dump_messages"),
        ('{"format": 1, "messages": [{"kind": "system"}]}', "not written by dump_messages"),
        ('{"format": 1, "messages": [{"kind": "user"}]}', "not written by dump_messages"),
        ('{"format": 2, "messages": []}', "format 2"),
    ],
)
def test_anything_else_is_a_value_error(saved, problem):
    with pytest.raises(ValueError, match=problem):
        load_messages(saved)


async def test_saved_conversation_continues_on_any_api(serve, claude, model):
    async def look_up(order: str) -> str:
        return "It was delivered."

    asks = Say(tool_calls=[("look_up", {"order": "A17"})], thinking_tokens=50)
    simulator, runtime = await serve([asks, "It came.", "On Monday."])
    first = await runtime.run(Agent(claude, tools=[look_up]), "Where is A17?", "1")
    history = load_messages(dump_messages(first.messages))
    second = await runtime.run(Agent(model, tools=[look_up]), "When?", "1", history=history)
    assert second.output == "On Monday." and not simulator.rejections
    assert "It was delivered." in simulator.exchanges[-1].prompt.text
    assert first.spent + second.spent == simulator.bill
