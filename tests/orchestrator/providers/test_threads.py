"""One runtime, shared as web servers share things."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import anthropic
import httpx2
import openai
import pytest

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import RateLimit, Runtime
from earmark.orchestrator.testing import Fault, Say, use


class Wrapper(httpx2.AsyncBaseTransport):
    def __init__(self):
        self.inner = httpx2.AsyncHTTPTransport()

    async def handle_async_request(self, request):
        return await self.inner.handle_async_request(request)

    async def aclose(self):
        await self.inner.aclose()


@pytest.fixture(params=["url", "variable", "httpx", "aiohttp", "wrapper"])
async def shared(request, serve, prices, monkeypatch):
    """Start a simulator, and a runtime that reaches it in each of the ways that there are, and was used once here."""
    async with AsyncExitStack() as stack:

        async def start(script, model, **options):
            sim, _ = await serve(lambda prompt: "Warm." if prompt.task == "Warm up." else script(prompt))
            sdk = anthropic if model.startswith("anthropic") else openai
            url, make = (sim.url, sdk.AsyncAnthropic) if sdk is anthropic else (f"{sim.url}/v1", sdk.AsyncOpenAI)
            clients = {sdk.__name__: url}
            if request.param == "variable":
                monkeypatch.setenv(f"{sdk.__name__.upper()}_BASE_URL", clients.pop(sdk.__name__))
            elif request.param != "url":
                http = sdk.DefaultAioHttpClient() if request.param == "aiohttp" else None
                http = httpx2.AsyncClient(transport=Wrapper()) if request.param == "wrapper" else http
                client = make(base_url=url, api_key="none", http_client=http)
                clients[sdk.__name__] = await stack.enter_async_context(client)
            runtime = await stack.enter_async_context(Runtime(clients=clients, prices=prices, **options))
            await runtime.run(Agent(model), "Warm up.", "1")
            sim.bill = 0
            return sim, runtime

        yield start


async def in_threads(count, work):
    with ThreadPoolExecutor(count) as threads:
        return await asyncio.gather(*(asyncio.wrap_future(threads.submit(work)) for _ in range(count)))


def all_measured(results, sim):
    assert {result.status for result in results} == {"complete"}
    assert sum(result.spent for result in results) == sum(result.measured for result in results) == sim.bill


async def test_threads_that_each_run_several_times_all_complete(shared, model):
    sim, runtime = await shared(lambda prompt: Say("Hi", delay_s=0.01), model)
    results = await in_threads(4, lambda: [runtime.run_sync(Agent(model), "Go.", "1") for _ in range(3)])
    all_measured([result for three in results for result in three], sim)


async def test_several_loops_share_one_limit_on_requests_in_flight(shared, claude):
    limits = {"anthropic": RateLimit(concurrent=2)}
    sim, runtime = await shared(lambda prompt: Say("Hi", delay_s=0.02), claude, rate_limits=limits)

    async def several():
        async with runtime:
            return await asyncio.gather(*(runtime.run(Agent(claude), "Go.", "1") for _ in range(4)))

    here, there = await asyncio.gather(several(), in_threads(3, lambda: asyncio.run(several())))
    all_measured([result for four in (here, *there) for result in four], sim)
    assert sim.peak == 2


async def test_a_sync_tool_can_run_on_the_same_runtime(shared, claude):
    inner = []

    def ask() -> str:
        inner.append(runtime.run_sync(Agent(claude), "Inner.", "1"))
        return "Asked."

    def script(prompt):
        return use("ask") if prompt.tools and not prompt.step else "Done."

    sim, runtime = await shared(script, claude, rate_limits={"anthropic": RateLimit(concurrent=1)})
    all_measured([await runtime.run(Agent(claude, tools=[ask]), "Go.", "1"), *inner], sim)
    assert len(inner) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_child_that_is_forked_during_a_call_has_its_own_connections_and_slots(shared, claude, until):
    forked = asyncio.Event()

    async def script(prompt):
        if prompt.task == "Parent.":
            await forked.wait()
        return "Hi"

    sim, runtime = await shared(script, claude, rate_limits={"anthropic": RateLimit(concurrent=1)})
    parent = asyncio.create_task(runtime.run(Agent(claude), "Parent.", "1"))
    await until(lambda: len(sim.exchanges) == 2)
    context = multiprocessing.get_context("fork")
    spent = context.SimpleQueue()
    child = context.Process(target=lambda: spent.put(runtime.run_sync(Agent(claude), "Child.", "1").measured))
    child.start()
    try:
        await until(lambda: child.exitcode is not None)
    finally:
        child.kill()
    forked.set()
    assert child.exitcode == 0
    after = await runtime.run(Agent(claude), "Go.", "1")
    assert spent.get() + (await parent).measured + after.measured == sim.bill
    assert len(sim.exchanges) == 4


async def test_the_pace_holds_across_threads(serve, claude):
    _, runtime = await serve(rate_limits={"anthropic": RateLimit(per_minute=600)})
    await runtime.run(Agent(claude), "Warm up.", "1")
    start = time.monotonic()
    await in_threads(4, lambda: runtime.run_sync(Agent(claude), "Go.", "1"))
    assert time.monotonic() - start >= 3 * 0.1


async def test_a_429_in_one_thread_pauses_the_others(serve, claude):
    sim, runtime = await serve([Fault(429, retry_after_s=30), "Hi"])
    await in_threads(1, lambda: runtime.run_sync(Agent(claude), "Go.", "1", limits=Limits(max_attempts=1)))
    waited = await in_threads(3, lambda: runtime.run_sync(Agent(claude), "Go.", "1", deadline_s=0.2))
    assert ({result.spent for result in waited}, len(sim.exchanges)) == ({0}, 1)


async def test_your_own_client_still_works_after_other_loops_have_used_it(serve, claude):
    sim, runtime = await serve()
    await in_threads(1, lambda: runtime.run_sync(Agent(claude), "Go.", "1"))
    messages = [{"role": "user", "content": "Go."}]
    reply = await sim.clients["anthropic"].messages.create(model="any", max_tokens=50, messages=messages)
    assert reply.content[0].text == "Simulated reply."
