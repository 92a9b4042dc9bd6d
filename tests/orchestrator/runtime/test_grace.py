"""Endings that let the calls in flight finish, so that they are charged what they cost and not their holds."""

import asyncio
import signal
import subprocess
import sys

import pytest

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.orchestrator import Workflow
from earmark.orchestrator.testing import Fault, Say, use


async def look(page: int) -> str:
    return f"FACT-{page}"


def slow_second_call(delay_s=0.3):
    return [use("look", page=1), Say("More.", [("look", {"page": 2})], delay_s=delay_s), "Done."]


@pytest.mark.parametrize("leaving", ["quietly", "by cancellation"])
async def test_leaving_a_stream_charges_the_call_in_flight_its_cost_and_starts_nothing(
    serve, model, books, until, leaving
):
    sim, runtime = await serve(slow_second_call(), observer=books)

    async def read():
        async with runtime.stream(Agent(model, tools=[look]), "Go.", "1") as run:
            runs.append(run)
            await until(lambda: len(sim.exchanges) == 2)
            if leaving == "by cancellation":
                reader.cancel()
                await asyncio.Event().wait()

    runs = []
    await asyncio.wait([reader := asyncio.create_task(read())])

    result = await runs[0].result()
    assert (result.spent, result.assumed, len(sim.exchanges)) == (sim.bill, 0, 2)
    assert (result.output, result.agents[0].stop_reason) == (None, "cancelled")
    assert "FACT-1" in result.text
    assert "FACT-2" not in result.text


async def test_an_answer_that_arrives_within_the_grace_is_complete(serve, claude, until):
    sim, runtime = await serve([Say("Done.", delay_s=0.1)])
    async with runtime.stream(Agent(claude), "Go.", "1") as run:
        await until(lambda: sim.exchanges)
    assert ((result := await run.result()).status, result.output) == ("complete", "Done.")


async def test_leaving_a_stream_does_not_wait_for_a_tool(serve, claude, until):
    async def stall() -> str:
        started.append(True)
        return await asyncio.Future()

    started, (_, runtime) = [], await serve([use("stall")])
    async with asyncio.timeout(10), runtime.stream(Agent(claude, tools=[stall]), "Go.", "1") as run:
        await until(lambda: started)
    assert (await run.result()).agents[0].stop_reason == "cancelled"


async def test_a_second_cancellation_ends_the_wait(serve, claude, until):
    sim, runtime = await serve([Fault("hang")])

    async def read():
        async with runtime.stream(Agent(claude), "Go.", "1", text=False) as run:
            await run.result()

    reader = asyncio.create_task(read())
    await until(lambda: sim.exchanges)
    reader.cancel()
    assert not (await asyncio.wait([reader], timeout=0.1))[0]
    reader.cancel()
    await until(reader.done)


async def test_a_stream_can_be_stopped_for_an_answer(serve, claude, until):
    sim, runtime = await serve(slow_second_call(0.1))
    async with runtime.stream(Agent(claude, tools=[look]), "Go.", "1") as run:
        await until(lambda: len(sim.exchanges) == 2)
        run.stop()
        result = await run.result()
    assert (result.status, result.output, result.spent, result.assumed) == ("partial", "Done.", sim.bill, 0)


async def test_a_call_in_flight_at_the_deadline_finishes_and_no_tool_starts_after_it(serve, model):
    sim, runtime = await serve([Say("Looking.", [("look", {"page": 1})], delay_s=1.2)])
    await runtime.run(Agent(model), "Warm up.", "0.0001")
    result = await runtime.run(Agent(model, tools=[look]), "Go.", "1", deadline_s=1)
    assert (result.spent, result.assumed, result.agents[0].stop_reason) == (sim.bill, 0, "deadline_exceeded")
    assert sim.bill > 0
    assert "FACT" not in result.text


async def test_synthesis_keeps_its_time_after_a_worker_has_used_its_grace(serve, claude):
    def script(prompt):
        return (
            {"tasks": ["a"]}
            if prompt.schema
            else Say("FACT-1", delay_s=2)
            if "Your task" in prompt.task
            else prompt.task
        )

    sim, runtime = await serve(script)
    await runtime.run(Agent(claude), "Warm up.", "1")
    workflow, before = Workflow(Planner(claude), Worker(claude), Synthesizer(claude)), sim.bill
    result = await runtime.run(workflow, "Go.", "1", deadline_s=1.5)
    assert (result.status, result.spent, result.assumed) == ("complete", sim.bill - before, 0)
    assert "FACT-1" in result.output


async def test_a_call_that_outlasts_the_grace_is_ended(serve, claude):
    _, runtime = await serve([Fault("hang")], limits={"grace_s": 0.1})
    async with asyncio.timeout(10):
        result = await runtime.run(Agent(claude), "Go.", "1", deadline_s=1)
    assert (result.agents[0].stop_reason, result.assumed) == ("deadline_exceeded", result.calls[0].worst_case)


PROGRAM = """
from earmark.agents import Agent
from earmark.orchestrator import Runtime, events
from earmark.orchestrator.testing import Say, ScriptedModel

def show(event):
    if isinstance(event, events.Settled):
        print(event.call.basis, flush=True)

def script(prompt):
    print("sent", flush=True)
    return Say("Done.", delay_s=1)

Runtime(listeners=[show]).run_sync(Agent(ScriptedModel(script)), "Go.", "1")
"""


def test_the_first_ctrl_c_lets_the_call_of_a_blocking_run_finish():
    command = [sys.executable, "-c", "import signal; signal.signal(2, signal.default_int_handler)" + PROGRAM]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "sent\n"
        process.send_signal(signal.SIGINT)
        printed, errors = process.communicate(timeout=30)
    assert printed == "measured\n"
    assert "KeyboardInterrupt" in errors
