import asyncio
import time

import pytest

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import RateLimit, Runtime, SetupError
from earmark.orchestrator.testing import Fault, Say


async def test_runs_share_one_limit_on_requests_in_flight(serve, claude):
    pair = asyncio.Barrier(2)

    async def script(prompt):
        await asyncio.wait_for(pair.wait(), 5)
        return Say("Hi", delay_s=0.01)

    sim, runtime = await serve(script, rate_limits={"anthropic": RateLimit(concurrent=2)})
    results = await asyncio.gather(*(runtime.run(Agent(claude), "Go.", "1") for _ in range(8)))
    assert (sim.peak, {result.status for result in results}) == (2, {"complete"})


async def test_requests_are_spaced_to_the_rate(serve, claude):
    _, runtime = await serve(rate_limits={"anthropic": RateLimit(per_minute=1200)})
    await runtime.run(Agent(claude), "Warm up.", "1")
    start = time.monotonic()
    await asyncio.gather(*(runtime.run(Agent(claude), "Go.", "1") for _ in range(5)))
    assert time.monotonic() - start >= 4 * 0.05


async def test_the_rate_holds_between_runs_of_a_runtime_that_was_never_entered(serve, claude):
    sim, _ = await serve()
    runtime = Runtime(clients=sim.clients, rate_limits={"anthropic": RateLimit(per_minute=1)})
    await runtime.run(Agent(claude), "Go.", "1")
    await runtime.run(Agent(claude), "Go.", "1", deadline_s=0.2)
    assert len(sim.exchanges) == 1


async def test_after_one_429_everyone_waits_for_that_provider_only(serve, claude):
    sim, runtime = await serve([Fault(429, retry_after_s=30), "Hi"])
    await runtime.run(Agent(claude), "Go.", "1", limits=Limits(max_attempts=1))

    waiting = await runtime.run(Agent(claude), "Go.", "1", deadline_s=0.1)
    elsewhere = await runtime.run(Agent("openai:simulated"), "Go.", "1", deadline_s=20)

    assert (waiting.agents[0].stop_reason, waiting.spent, elsewhere.output) == ("deadline_exceeded", 0, "Hi")
    assert [exchange.api for exchange in sim.exchanges] == ["anthropic", "openai"]


async def test_a_call_cancelled_in_the_queue_is_free_and_keeps_no_slot(serve, claude, until, books):
    sim, runtime = await serve([Fault("hang"), "Hi"], rate_limits={"anthropic": RateLimit(concurrent=1)})
    first = asyncio.create_task(runtime.run(Agent(claude), "Go.", "1"))
    await until(lambda: sim.exchanges)
    queued = asyncio.create_task(runtime.run(Agent(claude), "Go.", "1", observer=books))
    await until(lambda: books.reserved)

    for task in (queued, first):
        task.cancel()
        await asyncio.wait([task])

    assert [(each.basis, each.outcome) for each in books.settlements] == [("void", "cancelled")]
    assert (await runtime.run(Agent(claude), "Go.", "1", deadline_s=5)).output == "Hi"


def test_a_rate_limit_that_cannot_work_fails_at_construction():
    with pytest.raises(SetupError, match="at least 1"):
        RateLimit(concurrent=0)
    with pytest.raises(SetupError, match="per provider"):
        Runtime(rate_limits={"antropic": RateLimit(concurrent=1)})


async def test_wide_run_narrows_to_what_the_provider_serves_at_once(serve, claude):
    serving = []

    async def script(prompt):
        if len(serving) == 10:
            return Fault(429, retry_after_s=0.01)
        serving.append(1)
        await asyncio.sleep(0.05)
        serving.pop()
        return "Done."

    sim, runtime = await serve(script)
    results = await asyncio.gather(*(runtime.run(Agent(claude), "Go.", "1") for _ in range(100)))
    assert {result.status for result in results} == {"complete"}
    assert sum(result.spent for result in results) == sim.bill
