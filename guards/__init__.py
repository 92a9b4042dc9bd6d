"""Pure decisions about a proposed model call, a tool call or a reply."""

from earmark.guards._actions import ModelReply, ReplyGuard, ToolGuard, ToolUse
from earmark.guards._call import Call, Refusal
from earmark.guards._chain import AnyGuard, Chain, Guard
from earmark.guards._history import Action, History, Progress, StepDigest
from earmark.guards._limits import Effort, Limits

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
