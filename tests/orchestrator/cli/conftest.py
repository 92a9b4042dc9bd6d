import json
import sys
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal
from click.testing import CliRunner

from earmark.orchestrator.cli import main
from earmark.orchestrator.testing import Simulator


@pytest.fixture
def provider(monkeypatch):
    """Start a simulator, on a thread because the command runs its own loop, and point both SDKs at it."""
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())

        def start(script, **options):
            simulator = stack.enter_context(portal.wrap_async_context_manager(Simulator(script, **options)))
            monkeypatch.setenv("ANTHROPIC_BASE_URL", simulator.url)
            monkeypatch.setenv("OPENAI_BASE_URL", f"{simulator.url}/v1")
            return simulator

        yield start


@pytest.fixture
def earmark(tmp_path, monkeypatch):
    """Run the command in an empty folder. With --json, the outcome's `json` is what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # --workflow adds to it
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def invoke(*arguments, stdin=None):
        outcome = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        outcome.json = json.loads(outcome.stdout) if "--json" in arguments and outcome.stdout else None
        return outcome

    return invoke
