"""Agents, their roles and their tools."""

from earmark.agents.agent import Agent
from earmark.agents.approval import Approval, Approve, Deny, Wait
from earmark.agents.context import Context
from earmark.agents.messages import Attachment, Message, Reply, ToolCall, ToolResult, ToolResults, Usage, User
from earmark.agents.plan import Plan, Task
from earmark.agents.result import AgentResult
from earmark.agents.roles import Planner, Synthesizer, Worker
from earmark.agents.saving import dump_messages, load_messages
from earmark.agents.tools import Tool, tool

__all__ = [
    "Agent",
    "AgentResult",
    "Approval",
    "Approve",
    "Attachment",
    "Context",
    "Deny",
    "Message",
    "Plan",
    "Planner",
    "Reply",
    "Synthesizer",
    "Task",
    "Tool",
    "ToolCall",
    "ToolResult",
    "ToolResults",
    "Usage",
    "User",
    "Wait",
    "Worker",
    "dump_messages",
    "load_messages",
    "tool",
]
