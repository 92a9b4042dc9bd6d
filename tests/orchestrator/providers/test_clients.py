import logging
import traceback
from dataclasses import replace

import anthropic
import openai
import pytest

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import CallFailed, Provider, Runtime, SetupError
from earmark.orchestrator.testing import Fault

KEY = "made-up-" + "0123456789abcdef"
CLAUDE, LUNA = "anthropic:claude-sonnet-4-6", "openai:gpt-6-luna"
ONCE = Limits(max_attempts=1)


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.mark.parametrize(("name", "variable"), [(CLAUDE, "ANTHROPIC_API_KEY"), (LUNA, "OPENAI_API_KEY")])
async def test_a_missing_key_fails_with_the_fix(name, variable):
    def nothing_may_be_sent(call):
        pytest.fail("A call was proposed without a key.")

    with pytest.raises(SetupError, match=f"set {variable}"):
        await Runtime(guards=[nothing_may_be_sent]).run(Agent(name), "Go.", "1")


async def test_your_own_client_without_a_key_costs_nothing(serve, books):
    sim, _ = await serve()
    async with anthropic.AsyncAnthropic(base_url=sim.url) as client:
        runtime = Runtime(clients={"anthropic": client}, observer=books, limits=Limits(backoff_s=0))
        try:
            said = (await runtime.run(Agent(CLAUDE), "Go.", "1")).agents[0].message
        except SetupError as error:
            said = str(error)
    assert not sim.exchanges
    assert sum(settlement.charge for settlement in books.settlements) == 0
    assert "key" in said


@pytest.mark.parametrize(("name", "path"), [(CLAUDE, ""), (LUNA, "/v1")])
async def test_the_usual_environment_variables_work(serve, keys, monkeypatch, name, path):
    sim, _ = await serve()
    monkeypatch.setenv(f"{name.partition(':')[0].upper()}_BASE_URL", sim.url + path)
    assert (await Runtime().run(Agent(name), "Go.", "1")).output == "Simulated reply."
    assert sim.exchanges[0].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("name", "make", "path"), [(CLAUDE, anthropic.AsyncAnthropic, ""), (LUNA, openai.AsyncOpenAI, "/v1")]
)
async def test_your_own_client_does_not_retry_and_is_left_as_it_was(serve, name, make, path):
    sim, _ = await serve(lambda prompt: Fault(500))
    async with make(base_url=sim.url + path, api_key=KEY, max_retries=5, default_headers={"x-team": "a"}) as client:
        await Runtime(clients={name.partition(":")[0]: client}, limits=ONCE).run(Agent(name), "Go.", "1")
        assert (client.max_retries, client.is_closed()) == (5, False)
    assert [exchange.headers["x-team"] for exchange in sim.exchanges] == ["a"]


async def test_a_synchronous_client_is_refused_with_the_fix(serve):
    sim, _ = await serve()
    with openai.OpenAI(base_url=sim.url, api_key=KEY) as client, pytest.raises(SetupError, match="AsyncOpenAI"):
        await Runtime(clients={"openai": client}).run(Agent(LUNA), "Go.", "1")


async def test_one_model_can_have_a_server_of_its_own(serve):
    (usual, _), (special, _) = await serve("usual"), await serve("special")
    async with Runtime(clients={"openai": f"{usual.url}/v1", LUNA: f"{special.url}/v1"}).envelope("1") as run:
        replies = [(await run.call(name, "Hello")).text for name in (LUNA, "openai:gpt-6.1-terra")]
    assert replies == ["special", "usual"]


@pytest.fixture(params=["sdk", "own"])
def everything_said(request, keys, monkeypatch, caplog):
    """What a failed run shows anywhere, with the key in the SDKs' variables or in a provider."""

    def said(urls, name, *, streamed):
        prefix = name.partition(":")[0]
        url, provider = urls[prefix.removesuffix("-chat")], Provider.built_in(prefix)
        if request.param == "sdk":
            monkeypatch.setenv(provider.url_variable, url)
        else:
            provider = replace(provider, url=url, api_key=KEY)
        return shown_by(provider, name, caplog, streamed)

    return said


async def shown_by(provider, name, caplog, streamed):
    caplog.set_level(logging.DEBUG, "earmark")
    async with Runtime(providers=[provider], limits=ONCE).stream(Agent(name), "Go.", "1", text=streamed) as run:
        heard = [event async for event in run]
        result = await run.result()
    error = result.agents[0].error
    assert isinstance(error, CallFailed)
    return (
        f"{traceback.format_exception(error)} {vars(error)} {result} {result.agents} {heard} {caplog.text} {provider}"
    )


@pytest.mark.parametrize("kind", [401, 500, "stream_error"])
@pytest.mark.parametrize("name", [CLAUDE, LUNA, "openai-chat:gpt-6-luna"])
async def test_a_key_that_the_provider_echoes_is_never_shown(serve, everything_said, name, kind):
    sim, _ = await serve([Fault(kind, message=f"Bad key {KEY}.")])
    said = await everything_said({"anthropic": sim.url, "openai": f"{sim.url}/v1"}, name, streamed=True)
    assert "Bad key [key]" in said
    assert KEY not in said


@pytest.mark.parametrize("name", [LUNA, "openai-chat:gpt-6-luna"])
async def test_a_key_that_is_echoed_with_status_200_is_never_shown(canned, everything_said, name):
    clients = await canned({"status": "failed", "error": {"message": f"Bad key {KEY}."}})
    assert KEY not in await everything_said(clients, name, streamed=False)


async def test_a_garbled_key_is_refused_without_being_shown(serve, monkeypatch):
    sim, _ = await serve()
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n{KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", sim.url)
    with pytest.raises(SetupError, match="copy it again") as refused:
        await Runtime().run(Agent(LUNA), "Go.", "1")
    assert KEY not in str(refused.value)
