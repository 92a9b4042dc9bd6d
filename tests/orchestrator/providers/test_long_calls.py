"""Turns that the provider pauses, and replies that take a long time to write."""

import socket
from dataclasses import replace

import openai
import pytest

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import Price, Provider, Runtime
from earmark.orchestrator.testing import Fault, Say, Simulator, use

CLAUDE = "anthropic:claude-sonnet-4-6"
SEARCHING = {"hosted_tools": [{"type": "web_search_20250305", "name": "web_search"}], "ceiling": "0.40"}
PAUSE = Say("Searching.", pauses=True)


@pytest.mark.parametrize("max_tokens", [1_000, 22_000], ids=["plain", "streamed"])
async def test_a_paused_turn_goes_on_from_its_search_results(serve, max_tokens):
    sim, runtime = await serve([PAUSE, Say(pauses=True), "Paris."])

    result = await runtime.run(Agent(CLAUDE, repairs=0, max_tokens=max_tokens, **SEARCHING), "Go.", "5")

    assert (result.output, result.spent) == ("Paris.", sim.bill)
    assert [each["content"][-1]["type"] for each in sim.exchanges[-1].body["messages"][1:]] == ["server_tool_use"] * 2


async def test_a_direct_call_gives_the_end_of_a_paused_turn_and_its_whole_cost(serve):
    sim, runtime = await serve([PAUSE, "Paris.", PAUSE, {"value": 7}])
    async with runtime.envelope("5") as run:
        text = await run.call(CLAUDE, "Go.", **SEARCHING)
        typed = await run.call(CLAUDE, "Go.", output_type=int, **SEARCHING)
    assert (text.text, text.finish, typed.output, text.cost + typed.cost) == ("Paris.", "complete", 7, sim.bill)


async def test_a_turn_that_never_ends_is_given_up_with_its_findings(serve):
    sim, runtime = await serve(lambda prompt: PAUSE)
    result = await runtime.run(Agent(CLAUDE, **SEARCHING), "Go.", "50")
    assert (result.agents[0].stop_reason, len(sim.exchanges), sim.rejections) == ("turn_unfinished", 10, [])
    assert "Searching." in result.text


async def test_a_write_up_can_follow_a_pause(serve):
    def note() -> str:
        return "Noted."

    sim, runtime = await serve([use("note"), PAUSE, "So far, nothing."])
    result = await runtime.run(Agent(CLAUDE, tools=[note], max_steps=2, **SEARCHING), "Go.", "5")
    assert (result.output, sim.rejections) == ("So far, nothing.", [])


async def test_a_call_with_a_large_limit_is_streamed_and_still_retried(serve, model):
    sim, runtime = await serve([Fault("drop"), "Long.", "Short."])
    async with runtime.envelope("10") as run:
        long, short = [await run.call(model, "Go.", max_tokens=limit) for limit in (100_000, 1_000)]
    assert (long.text, short.text) == ("Long.", "Short.")
    assert [each.body.get("stream", False) for each in sim.exchanges] == [True, True, False]
    assert (run.calls[1].kind, run.calls[1].charge) == ("text", sim.exchanges[1].cost)


@pytest.mark.parametrize("through", ["url", "environment", "aiohttp client", "httpx client"])
async def test_connections_have_tcp_keep_alive(monkeypatch, through):
    probed, set_option = [], socket.socket.setsockopt

    def watched(self, level, option, value):
        if (level, option) == (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL):
            probed.append(self.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        set_option(self, level, option, value)

    monkeypatch.setattr(socket.socket, "setsockopt", watched)
    async with Simulator() as sim:
        url = f"{sim.url}/v1"
        if through == "environment":
            monkeypatch.setenv("OPENAI_BASE_URL", url)
        client = openai.AsyncOpenAI(base_url=url, api_key="k", http_client=openai.DefaultAsyncHttpxClient())
        targets = {"url": url, "aiohttp client": sim.clients["openai"], "httpx client": client}
        clients = {"openai": targets[through]} if through in targets else {}
        async with client:
            await Runtime(clients=clients, prices={"openai:m": Price(3, 15)}).run(Agent("openai:m"), "Go.", "1")
    assert probed == [1]


@pytest.mark.parametrize(("is_own", "basis"), [(True, "void"), (False, "assumed")])
async def test_anthropics_own_500_is_not_billed_and_a_proxys_may_be(is_own, basis):
    async with Simulator([Fault(500), "Done."]) as sim:
        host = replace(Provider.built_in("anthropic"), url=sim.url, api_key="key")
        host = replace(host, default_url=sim.url) if is_own else host
        result = await Runtime(providers=[host], limits=Limits(backoff_s=0)).run(Agent(CLAUDE), "Go.", "1")
    assert [(call.basis, call.error) for call in result.calls] == [(basis, "provider_error"), ("measured", None)]
