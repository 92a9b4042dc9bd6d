import os
import secrets
from contextlib import AsyncExitStack

import pytest

from earmark.orchestrator import Store


@pytest.fixture
def temporal():
    if not (address := os.environ.get("EARMARK_TEST_TEMPORAL")):
        pytest.skip("Set EARMARK_TEST_TEMPORAL to the host:port of `temporal server start-dev`.")
    return address


@pytest.fixture
def queue():
    return f"test-{secrets.token_hex(6)}"


@pytest.fixture
async def spread(serve, temporal, queue, new_postgres):
    """A simulator, and a cluster on PostgreSQL with one worker in this process."""
    from earmark.orchestrator.temporal import Cluster

    async with AsyncExitStack() as stack:

        async def start(script, workflow, *, slots=16, deps=None, **options):
            sim, runtime = await serve(script, store=Store(new_postgres()), **options)
            cluster = await stack.enter_async_context(Cluster(temporal, runtime, workflow, queue=queue))
            if slots:
                await stack.enter_async_context(cluster.worker(slots=slots, deps=deps, drain_s=1))
            return sim, runtime, cluster

        yield start
