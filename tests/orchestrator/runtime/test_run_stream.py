import asyncio

import pytest

from earmark.agents import Agent, Context, Planner, Synthesizer, Worker
from earmark.guards import Limits, Progress
from earmark.orchestrator import Runtime, SetupError, Workflow, events
from earmark.orchestrator.testing import Fault, ScriptedModel, use


async def dig(page: int) -> str:
    return f"FACT-{page}"


def stalling(kind=Agent):
    return kind(ScriptedModel([use("dig", page=1), Fault("hang")]), tools=[dig])


async def test_a_run_tells_its_story_in_order(serve, model):
    sim, runtime = await serve([use("dig", page=1), "The whole answer, in pieces."])

    async with runtime.stream(Agent(model, tools=[dig]), "Go.", "1", run_id="r1") as run:
        heard = [event async for event in run]

    story = " ".join(type(event).__name__ for event in heard if not isinstance(event, events.TextDelta))
    assert story == "RunStarted Spawned AgentStarted Held Settled ToolStarted ToolFinished Held Settled Ended RunEnded"
    assert "".join(event.text for event in heard if isinstance(event, events.TextDelta)) == (await run.result()).output
    assert {event.run_id for event in heard} == {"r1"}
    assert (heard[-1].status, heard[-1].spent) == ("complete", sim.bill)


async def test_a_slow_reader_delays_nothing_and_is_told_what_it_missed():
    async def chatter(context: Context) -> None:
        for _ in range(10_500):
            context.report(Progress.CONTEXT_CHANGED)

    everything = []
    agent = Agent(ScriptedModel([use("chatter"), "Done."]), tools=[chatter])
    async with Runtime(listeners=[everything.append]).stream(agent, "Go.", "1") as run:
        assert (await run.result()).output == "Done."
        missed, *kept = [event async for event in run]
    assert kept == everything[-10_000:]
    assert missed.count == len(everything) - 10_000


@pytest.mark.parametrize("leaving", ["quietly", "by an error", "by cancellation"])
async def test_a_reader_that_leaves_ends_the_run_and_leaks_nothing(books, until, leaving):
    agent, tasks = stalling(), asyncio.all_tasks()

    async def read():
        async with Runtime(observer=books, limits=Limits(grace_s=0.05)).stream(agent, "Go.", "1"):
            await until(lambda: agent.model.calls == 2)
            if leaving == "by an error":
                raise KeyError
            if leaving == "by cancellation":
                reader.cancel()
                await asyncio.Event().wait()

    reader = asyncio.create_task(read())
    [end] = await asyncio.gather(reader, return_exceptions=True)

    assert type(end) is {"by an error": KeyError, "by cancellation": asyncio.CancelledError}.get(leaving, type(None))
    assert [each.outcome for each in books.settlements] == ["completed", "cancelled"]
    assert asyncio.all_tasks() == tasks


async def test_cancel_spends_no_more_and_gives_what_was_found(until):
    worker, writer = stalling(Worker), ScriptedModel()
    workflow = Workflow(Planner(ScriptedModel([{"tasks": ["a"]}])), worker, Synthesizer(writer))
    async with Runtime().stream(workflow, "Go.", "2.50") as run:
        await until(lambda: worker.model.calls == 2)
        run.cancel()
        result = await run.result()
    assert (result.status, result.agents[1].stop_reason, writer.calls) == ("findings_only", "cancelled", 0)
    assert "FACT-1" in result.text


async def test_bad_input_is_raised_on_entry():
    with pytest.raises(SetupError, match="not empty"):
        async with Runtime().stream(Agent(ScriptedModel()), " ", "1"):
            pytest.fail("The block was entered.")


async def test_a_listener_that_raises_costs_nothing():
    heard = []
    result = await Runtime(listeners=[lambda event: 1 / 0, heard.append]).run(Agent(ScriptedModel()), "Go.", "1")
    assert (result.status, heard[-1].spent) == ("complete", result.spent)


def test_an_async_listener_is_refused_since_nothing_would_await_it():
    async def listener(event): ...

    with pytest.raises(SetupError, match="listener"):
        Runtime(listeners=[listener])
