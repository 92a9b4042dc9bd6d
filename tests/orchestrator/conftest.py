import asyncio
from contextlib import suppress

import pytest

from earmark.orchestrator import RunNotPermitted


@pytest.fixture
async def skip_ahead(monkeypatch):
    """Move the event loop's clock on, so that a deadline passes at a chosen point rather than after a real wait."""
    loop, skipped = asyncio.get_running_loop(), []
    now = loop.time
    monkeypatch.setattr(loop, "time", lambda: now() + sum(skipped))
    return skipped.append


@pytest.fixture
def run_paying():
    """A run of the application's own control flow that pays each amount in turn, until it is refused."""

    async def nothing():
        pass

    async def run(runtime, *amounts, budget="10", **names):
        with suppress(RunNotPermitted):
            async with runtime.envelope(budget, **names) as root:
                for amount in amounts:
                    await root.pay("fee", amount, nothing)

    return run
