"""Pure decisions about a proposed model call, a tool call or a reply."""

from earmark.guards.actions import ModelReply, ReplyGuard, ToolGuard, ToolUse
from earmark.guards.call import Call, Refusal
from earmark.guards.chain import AnyGuard, Chain, Guard
from earmark.guards.history import Action, History, Progress, StepDigest
from earmark.guards.limits import Effort, Limits

__all__ = [
    "Action",
    "AnyGuard",
    "Call",
    "Chain",
    "Effort",
    "Guard",
    "History",
    "Limits",
    "ModelReply",
    "Progress",
    "Refusal",
    "ReplyGuard",
    "StepDigest",
    "ToolGuard",
    "ToolUse",
]
