"""Agents, their roles and their tools."""

from earmark.agents.agent import Agent, AgentOptions
from earmark.agents.approval import Approval, Approve, Approver, Deny, Wait
from earmark.agents.context import Context, StandsForAgent
from earmark.agents.host import ModelObject
from earmark.agents.messages import Attachment, Message, Opaque, Reply, ToolCall, ToolResult, ToolResults, Usage, User
from earmark.agents.plan import Plan, Task
from earmark.agents.result import Adaptation, AgentResult
from earmark.agents.roles import Planner, Synthesizer, Worker
from earmark.agents.saving import dump_messages, load_messages
from earmark.agents.tools import Tool, ToolOptions, tool

__all__ = [
    "Adaptation",
    "Agent",
    "AgentOptions",
    "AgentResult",
    "Approval",
    "Approve",
    "Approver",
    "Attachment",
    "Context",
    "Deny",
    "Message",
    "ModelObject",
    "Opaque",
    "Plan",
    "Planner",
    "Reply",
    "StandsForAgent",
    "Synthesizer",
    "Task",
    "Tool",
    "ToolCall",
    "ToolOptions",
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
