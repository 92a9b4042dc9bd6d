import pytest
from pydantic import create_model

from earmark.agents import Agent
from earmark.orchestrator import Price, Runtime, SetupError
from earmark.orchestrator.testing import Simulator


async def test_a_client_whose_middleware_could_resend_is_refused(claude):
    async def twice(request, call_next):
        await call_next(request)
        return await call_next(request)

    async with Simulator() as sim:
        runtime = Runtime(clients={"anthropic": sim.clients["anthropic"].with_options(middleware=[twice])})
        with pytest.raises(SetupError, match="has middleware"):
            await runtime.run(Agent(claude), "Go.", "1")
    assert not sim.exchanges


async def test_cache_writes_behind_a_proxy_are_charged_as_the_vendors_charge_them(serve):
    sim, runtime = await serve(sim={"caching": True}, prices={"openai:proxied": Price("3", "15")})
    result = await runtime.run(Agent("openai:proxied"), "word " * 5_000, "1")
    assert result.calls[0].usage.cache_write_tokens > 5_000
    assert result.spent == sim.bill


async def test_a_format_in_its_older_spelling_is_counted(serve, claude):
    shape = {"type": "json_schema", "schema": {"type": "string", "description": "word " * 10_000}}
    _, runtime = await serve()
    async with runtime.envelope("0.10") as run:
        await run.call(claude, "Go.", max_tokens=100, extra_body={"output_format": shape})
    assert run.calls[0].input_bound > 12_500


async def test_nested_references_are_bounded_as_if_written_out(serve, claude):
    level = str
    for depth in range(4):
        level = create_model(f"Level{depth}", **{f"field_{n}": (level, ...) for n in range(8)})

    async def fill(form: level) -> str:
        return "Filled."

    _, runtime = await serve()
    result = await runtime.run(Agent(claude, tools=[fill]), "Go.", "100")
    assert result.calls[0].input_bound > 8**4 * len('"field_0":{"type":"string"}')
