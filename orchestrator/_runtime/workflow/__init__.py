"""A planner, workers and a synthesizer, sharing one envelope."""

from earmark.orchestrator._runtime.workflow.workflow import Workflow

__all__ = ["Workflow"]
