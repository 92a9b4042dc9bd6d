import asyncio
import itertools

import pytest
from pydantic import BaseModel

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import CallFailed, Runtime, events
from earmark.orchestrator.testing import Fault, ScriptedModel


class City(BaseModel):
    name: str


def numbered():
    numbers = itertools.count(1)
    return lambda prompt: f"{prompt.task} {next(numbers)}"


async def test_calls_are_replayed_by_what_they_ask_in_whatever_order(here):
    model = ScriptedModel(numbered())

    async def work(prompts):
        async with Runtime(store=here.store).envelope("1", run_id="run_1") as run:
            replies = await asyncio.gather(*(run.call(model, prompt) for prompt in prompts))
        assert run.spent == sum(reply.cost for reply in replies)
        return [reply.text for reply in replies]

    assert await work("aba") == ["a 1", "b 2", "a 3"]
    assert await work("cbaaa") == ["c 4", "b 2", "a 1", "a 3", "a 5"]
    assert await work("aaabc") == ["a 1", "a 3", "a 5", "b 2", "c 4"]


async def test_reply_to_the_applications_own_retry_is_replayed(here):
    model = ScriptedModel([Fault(503), "Paid once.", "Paid twice."])
    for _ in range(2):
        async with Runtime(store=here.store, limits=Limits(max_attempts=1)).envelope("1", run_id="run_1") as run:
            try:
                reply = await run.call(model, "Go.")
            except CallFailed:
                reply = await run.call(model, "Go.")
        assert reply.text == "Paid once."


async def test_typed_call_is_replayed_with_its_repairs(here):
    model = ScriptedModel(["Not JSON.", {"name": "Oslo"}])
    for _ in range(2):
        async with Runtime(store=here.store).envelope("1", run_id="run_1") as run:
            reply = await run.call(model, "A city?", output_type=City)
        assert (reply.output, reply.cost, model.calls) == (City(name="Oslo"), run.spent, 2)


async def test_children_and_their_agents_carry_on(here):
    model = ScriptedModel(numbered())

    async def work():
        async with Runtime(store=here.store).envelope("2", run_id="run_1") as run:
            async with run.child("team", usd="1") as team:
                done = [await team.run(Agent(model), task, usd="0.30") for task in ("x", "y", "x")]
            return [(each.path, each.output, each.spent) for each in done], team.spent, run.available

    assert await work() == await work()
    assert model.calls == 3


async def test_a_changed_agent_keeps_the_answer_that_it_had_given(here):
    model = ScriptedModel()
    async with Runtime(store=here.store).envelope("1", run_id="run_1") as run:
        await run.run(Agent(model), "Go.")
    async with Runtime(store=here.store).envelope("1", run_id="run_1") as run:
        assert (await run.run(Agent(model, instructions="New."), "Go.")).completed
    assert model.calls == 1


async def test_changed_prompt_gets_a_new_reply_and_the_unused_one_is_reported(here):
    model, told = ScriptedModel(numbered()), []
    for prompt, expected in (("a", "a 1"), ("b", "b 2")):
        async with Runtime(store=here.store, listeners=[told.append]).envelope("1", run_id="run_1") as run:
            assert (await run.call(model, prompt)).text == expected
    assert [event.kind for event in told if isinstance(event, events.Adapted)] == ["replies_not_replayed"]


async def test_finished_stream_is_replayed_and_an_abandoned_one_is_not(here, serve, model):
    sim, runtime = await serve("word " * 200, store=here.store, limits={"grace_s": 0})
    for _ in range(2):
        async with runtime.envelope("1", run_id="run_1") as run:
            async with run.stream(model, "Read.") as stream:
                assert "".join([text async for text in stream]) == "word " * 200
                assert (await stream.reply()).cost == sim.exchanges[0].cost
            async with run.stream(model, "Leave.") as stream:
                await anext(stream)
    assert [exchange.prompt.task for exchange in sim.exchanges] == ["Read.", "Leave.", "Leave."]
    assert sim.bill <= run.spent


@pytest.mark.parametrize("streamed", [False, True])
async def test_scoped_client_gets_the_same_answer_without_a_request(here, serve, model, streamed):
    api, _, name = model.partition(":")
    hello = [{"role": "user", "content": "Hello"}]

    async def ask(run):
        client = run.client(api.removesuffix("-chat"))
        if api == "anthropic":
            answer = await client.messages.create(model=name, messages=hello, max_tokens=99, stream=streamed)
        elif api == "openai":
            answer = await client.responses.create(model=name, input=hello, max_output_tokens=99, stream=streamed)
        else:
            answer = await client.chat.completions.create(model=name, messages=hello, max_tokens=99, stream=streamed)
        return [event async for event in answer] if streamed else answer

    sim, runtime = await serve([Fault(503, retry_after_s=0.001), "①", "②"], store=here.store)
    answers = []
    for _ in range(2):
        async with runtime.envelope("1", run_id="run_1") as run:
            answers.append([await ask(run), await ask(run)])
    assert answers[0] == answers[1]
    assert "②" in str(answers[1][1])
    assert (len(sim.exchanges), run.spent) == (3, sim.bill)
