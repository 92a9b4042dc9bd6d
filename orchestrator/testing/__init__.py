"""Fake models for tests: one in process, and one behind a loopback server that keeps its own bill."""

from earmark.orchestrator.testing.script import Fault, Prompt, Say, use
from earmark.orchestrator.testing.scripted import ScriptedModel
from earmark.orchestrator.testing.simulator import Exchange, Rates, Simulator

__all__ = ["Exchange", "Fault", "Prompt", "Rates", "Say", "ScriptedModel", "Simulator", "use"]
