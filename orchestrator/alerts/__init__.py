"""Telling someone that a tenant nears its budget, that work was refused, or that a call cost more than its hold."""

from earmark.orchestrator.alerts._listener import Alerts
from earmark.orchestrator.alerts._message import Alert

__all__ = ["Alert", "Alerts"]
