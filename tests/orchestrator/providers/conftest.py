import asyncio
import json
import re
import sysconfig
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from earmark.guards import Limits
from earmark.orchestrator import Price, Runtime
from earmark.orchestrator.testing import Simulator
from earmark.orchestrator.testing._simulator.listener import listen

PATHS = ("/v1/messages", "/v1/responses", "/v1/chat/completions")


@pytest.fixture
def earmark_run():
    async def run(*options):
        program = Path(sysconfig.get_path("scripts"), "earmark")
        process = await asyncio.create_subprocess_exec(program, "run", "Go.", "--budget", "5", *options)
        await process.wait()

    return run


@pytest.fixture
def prices():
    return {"openai:simulated": Price("3", "15", cache_read="0.30", cache_write="3.75")}


@pytest.fixture
async def acting_as():
    """Start a simulator that acts as a host, and a runtime that reaches it under the given models' prefixes."""
    async with AsyncExitStack() as stack:

        async def start(host, script, *models, **options):
            sim = await stack.enter_async_context(Simulator(script, host=host))
            runtime = Runtime(
                clients={name.partition(":")[0]: f"{sim.url}/v1" for name in models},
                prices=dict.fromkeys(models, Price("3", "15")),
                limits=Limits(backoff_s=0),
                **options,
            )
            return sim, await stack.enter_async_context(runtime)

        yield start


@pytest.fixture
async def rewriting(prices):
    """Start a simulator, a proxy that replaces patterns in its answers, and a runtime that is pointed at the proxy."""
    async with AsyncExitStack() as stack:

        async def start(script, *replacements, **options):
            sim = await stack.enter_async_context(Simulator(script))
            session = await stack.enter_async_context(aiohttp.ClientSession(sim.url))

            async def respond(request):
                async with session.post(request.path, data=await request.read(), headers=request.headers) as answer:
                    body = await answer.read()
                for pattern, replacement in replacements:
                    body = re.sub(pattern, replacement, body)
                return web.Response(body=body, status=answer.status, content_type=answer.content_type)

            sim.proxy_url = url = await stack.enter_async_context(listen(dict.fromkeys(PATHS, respond)))
            clients = {"anthropic": url, "openai": f"{url}/v1"}
            return sim, Runtime(clients=clients, prices=prices, limits=Limits(backoff_s=0), **options)

        yield start


@pytest.fixture
async def canned():
    """Start a loopback server that always gives one body, or one list of events, and return `clients` for it."""
    async with AsyncExitStack() as stack:

        async def start(answer):
            async def respond(request):
                await request.read()
                if isinstance(answer, dict):
                    return web.json_response(answer)
                text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in answer)
                return web.Response(text=text, content_type="text/event-stream")

            url = await stack.enter_async_context(listen(dict.fromkeys(PATHS, respond)))
            return {"anthropic": url, "openai": f"{url}/v1"}

        yield start
