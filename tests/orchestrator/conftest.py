import asyncio

import pytest


@pytest.fixture
async def skip_ahead(monkeypatch):
    """Move the event loop's clock on, so that a deadline passes at a chosen point rather than after a real wait."""
    loop, skipped = asyncio.get_running_loop(), []
    now = loop.time
    monkeypatch.setattr(loop, "time", lambda: now() + sum(skipped))
    return skipped.append
