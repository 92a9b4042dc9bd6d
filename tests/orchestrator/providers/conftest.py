import json
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from earmark.orchestrator.testing.simulator.listener import listen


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

            paths = ("/v1/messages", "/v1/responses", "/v1/chat/completions")
            url = await stack.enter_async_context(listen(dict.fromkeys(paths, respond)))
            return {"anthropic": url, "openai": f"{url}/v1"}

        yield start
