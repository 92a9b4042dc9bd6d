"""Telling someone that a tenant nears its budget, that work was refused, or that a call cost more than its hold."""

from earmark.orchestrator.alerts.listener import Alerts
from earmark.orchestrator.alerts.message import Alert

__all__ = ["Alert", "Alerts"]
