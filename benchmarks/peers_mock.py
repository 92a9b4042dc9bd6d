"""A Chat Completions server on loopback that plays the tool loop and little else, so that it keeps out of the way."""

import time
from contextlib import asynccontextmanager

import orjson
import psutil
from aiohttp import web
from contestants.work import LOOP_CALLS, answer, page_text


class Mock:
    def __init__(self):
        self.expect_contestant()

    def expect_contestant(self):
        """Call it just before a contestant's process is started, as this process's only child."""
        self.calls, self._started = 0, time.perf_counter()
        self.first_request = {}
        """The time and the CPU that the contestant had used by then."""

    @asynccontextmanager
    async def serve(self):
        """Yields its URL."""
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _complete(self, request):
        if not self.calls:
            (contestant,) = psutil.Process().children()
            wall_s, cpu_s = time.perf_counter() - self._started, sum(contestant.cpu_times()[:2])
            self.first_request = {"start_ms": wall_s * 1e3, "start_cpu_ms": cpu_s * 1e3}
        self.calls += 1
        raw = await request.read()
        body = orjson.loads(raw)
        messages = [message for message in body["messages"] if message["role"] not in ("system", "developer")]
        step = sum(message["role"] == "tool" for message in messages)
        if step and page_text(step - 1) not in str(messages[-1]["content"]):
            raise web.HTTPBadRequest(text="The last message is not the result of the last tool call.")
        if step < LOOP_CALLS - 1:
            function = {"name": "read", "arguments": f'{{"page":{step}}}'}
            call = {"id": f"call_{self.calls}", "type": "function", "function": function}
            message, finish = {"content": None, "tool_calls": [call]}, "tool_calls"
        else:
            message, finish = {"content": answer(step, earlier=len(messages) - 2 * step - 1)}, "stop"
        tokens = len(raw) // 4
        reply = {
            "id": f"chatcmpl-{self.calls}",
            "object": "chat.completion",
            "created": 1_800_000_000,
            "model": body["model"],
            "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20},
        }
        return web.Response(body=orjson.dumps(reply), content_type="application/json")
