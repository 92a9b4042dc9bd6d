"""Pure decisions about a proposed model call."""

from earmark.guards.call import Call, Refusal
from earmark.guards.chain import Chain, Guard
from earmark.guards.history import Action, History, Progress
from earmark.guards.limits import Effort, Limits

__all__ = ["Action", "Call", "Chain", "Effort", "Guard", "History", "Limits", "Progress", "Refusal"]
