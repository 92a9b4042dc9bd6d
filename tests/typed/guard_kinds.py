"""Checked by test_types.py, and never run. Each mistake is marked with the error that it must get."""

from earmark.agents import Agent
from earmark.guards import Call, ModelReply, Refusal, ReplyGuard, ToolGuard, ToolUse


def for_calls(call: Call) -> Refusal | None: ...


async def for_tools(use: ToolUse) -> Refusal | None: ...


def for_replies(reply: ModelReply) -> Refusal | None: ...


class Careful(Agent):
    guards = (for_calls, ToolGuard(for_tools), ReplyGuard(for_replies))


Agent("m", guards=[for_tools])  # error: list-item
ToolGuard(for_replies)  # error: arg-type
