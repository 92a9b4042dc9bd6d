"""Replies that are odd, damaged or wrong about their own cost. A proxy rewrites what the simulator answers."""

import re
from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.orchestrator import Stopped
from earmark.orchestrator.gateway import Gateway, create_key
from earmark.orchestrator.testing import Say, use

CHAT = "openai-chat:simulated"
LARGE = 1234567890123456789012
OUTPUT, INPUT = rb'"(output|completion)_tokens":\d+', rb'"(input|prompt)_tokens":\d+'
NO_TOTAL = rb'"total_tokens":\d+', b'"total_tokens":null'
ENDING = rb'"(stop_reason|finish_reason|status)":"(?:end_turn|stop|completed)"'
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


async def run(runtime, agent, streamed, task="Go.", budget="20", **options):
    async with runtime.stream(agent, task, budget, text=streamed, **options) as running:
        return await running.result()


async def ask(client, model, messages, streamed):
    """The text that a stock SDK client reads."""
    api, _, name = model.partition(":")
    if api == "anthropic":
        reply = await client.messages.create(model=name, messages=messages, max_tokens=200, stream=streamed)
        if streamed:
            return "".join([event.delta.text async for event in reply if event.type == "content_block_delta"])
        return reply.content[0].text
    if api == "openai":
        reply = await client.responses.create(model=name, input=messages, max_output_tokens=200, stream=streamed)
        if streamed:
            return "".join([event.delta async for event in reply if event.type == "response.output_text.delta"])
        return reply.output_text
    reply = await client.chat.completions.create(model=name, messages=messages, max_tokens=200, stream=streamed)
    if streamed:
        return "".join([choice.delta.content or "" async for chunk in reply for choice in chunk.choices])
    return reply.choices[0].message.content


async def test_a_server_that_reports_no_output_cannot_pass_the_cap(rewriting, model):
    sim, runtime = await rewriting(lambda prompt: Say("word " * 1600), (OUTPUT, rb'"\1_tokens":0'), NO_TOTAL)
    async with runtime.envelope("0.50") as branch:
        with pytest.raises(Stopped, match="left"):
            for _ in range(200):
                await branch.call(model, "Go.", max_tokens=2000)
    assert 0 < sim.bill <= branch.spent <= Decimal("0.50")


@streamed_or_not
@pytest.mark.parametrize(
    "lie",
    [
        (OUTPUT, rb'"\1_tokens":0'),
        (OUTPUT, rb'"\1_tokens":7'),
        (OUTPUT, rb'"\1_tokens":-500'),
        (INPUT, rb'"\1_tokens":3'),
        (INPUT, rb'"\1_tokens":-3'),
        (rb'"(cached|ephemeral_1h_input)_tokens":0', rb'"\1_tokens":-1'),
        (rb'"(cached|ephemeral_1h_input)_tokens":0', rb'"\1_tokens":90000'),
    ],
)
async def test_usage_that_cannot_be_right_counts_as_missing(rewriting, model, lie, streamed):
    sim, runtime = await rewriting("word " * 100, lie, NO_TOTAL)
    result = await run(runtime, Agent(model), streamed, "some words " * 100)
    assert (result.status, result.measured) == ("complete", 0)
    assert 0 < sim.bill <= result.assumed


@pytest.mark.parametrize("say", [use("look"), Say(thinking_tokens=500)])
async def test_tool_calls_and_thinking_are_output_too(rewriting, claude, say):
    def look() -> str:
        return "Nothing."

    sim, runtime = await rewriting([say, "Done.", "Done."], (OUTPUT, rb'"\1_tokens":0'))
    result = await runtime.run(Agent(claude, tools=[look]), "Go.", "20")
    assert result.calls[0].basis == "assumed"
    assert sim.bill <= result.spent


async def test_a_total_below_its_parts_counts_as_missing(rewriting):
    sim, runtime = await rewriting("Done.", (NO_TOTAL[0], b'"total_tokens":2'))
    assert (await runtime.run(Agent(CHAT), "Go.", "20")).assumed >= sim.bill > 0


async def test_long_tokens_of_spaces_and_rules_are_believed(serve, model):
    sim, runtime = await serve([Say("Title" + "-" * 640 + " " * 640, output_tokens=22, input_tokens=30)])
    assert (await runtime.run(Agent(model), "Go." + " " * 2000, "20")).measured == sim.bill


@streamed_or_not
@pytest.mark.parametrize(("ending", "calls"), [(b"error", 4), (b"cancelled", 4), (b"something_new", None)])
async def test_an_ending_that_is_no_known_success_is_not_complete(rewriting, model, ending, calls, streamed):
    sim, runtime = await rewriting("It is safe to delete the", (ENDING, rb'"\1":"%b"' % ending))
    result = await run(runtime, Agent(model), streamed)
    assert result.status != "complete"
    assert calls in (None, len(result.calls))
    assert result.measured == sim.bill


@streamed_or_not
@pytest.mark.parametrize("ending", [b"null", b'""', b'"eos"', b'"STOP"'])
async def test_a_reply_with_usage_and_no_reason_or_another_word_for_stop_is_whole(rewriting, ending, streamed):
    sim, runtime = await rewriting("All done.", (ENDING, rb'"\1":' + ending))
    result = await run(runtime, Agent(CHAT), streamed)
    assert (result.status, result.output, result.measured, len(result.calls)) == ("complete", "All done.", sim.bill, 1)


@pytest.mark.parametrize("lost", [rb"data: \[DONE\]", rb'"usage"'])
async def test_a_stream_with_no_reason_needs_both_usage_and_done(rewriting, lost):
    _, runtime = await rewriting("Half of", (ENDING, rb'"\1":null'), (lost, b'"x"'))
    assert (await run(runtime, Agent(CHAT), True)).status == "failed"


async def test_a_reply_with_no_reason_that_used_its_whole_limit_is_cut_off(rewriting):
    _, runtime = await rewriting("word " * 500, (rb'"length"', b"null"))
    async with runtime.envelope("1") as branch:
        assert (await branch.call(CHAT, "Go.", max_tokens=50)).finish == "cut_off"


broken_characters = pytest.mark.parametrize("broken", [rb"\\ud83d", rb"\\uDE00", b"\xf0\x9f\x98"])


@streamed_or_not
@broken_characters
async def test_a_broken_character_is_read_once_stored_and_sent_back(rewriting, model, broken, streamed, tmp_path):
    def note(text: str) -> str:
        return text

    script = [Say("Look ~", [("note", {"text": "a~"})]), "Done ~"]
    sim, runtime = await rewriting(script, (b"~", broken), store=tmp_path / "store.db")
    for _ in range(2):  # the second time, from the store
        result = await run(runtime, Agent(model, tools=[note]), streamed, run_id="one")
        assert (result.output, result.measured, len(sim.exchanges)) == ("Done \ufffd", sim.bill, 2)
    assert sim.exchanges[1].prompt.lines[-1].text == "a\ufffd"


async def test_a_character_that_is_split_between_two_events_is_joined(rewriting, model):
    _, runtime = await rewriting("<>", (b"<", rb"\\ud83d"), (b">", rb"\\ude00"))
    async with runtime.envelope("1") as branch, branch.stream(model, "Go.") as stream:
        assert "".join([text async for text in stream]) == (await stream.reply()).text == "\N{GRINNING FACE}"


@streamed_or_not
@broken_characters
async def test_a_scoped_client_can_send_a_broken_character_back(rewriting, model, broken, streamed, tmp_path):
    sim, runtime = await rewriting("Done ~", (b"~", broken), store=tmp_path / "store.db")
    async with runtime.envelope("1") as branch:
        await talk_twice(branch.client(re.split("[-:]", model)[0]), model, streamed)
    assert (branch.spent, len(sim.exchanges)) == (sim.bill, 2)


@streamed_or_not
@broken_characters
async def test_a_gateways_client_can_send_a_broken_character_back(rewriting, prices, model, broken, streamed):
    sim, _ = await rewriting("Done ~", (b"~", broken))
    async with Gateway(":memory:", anthropic_url=sim.proxy_url, openai_url=sim.proxy_url, prices=prices) as gateway:
        await gateway.store.set_tenant("acme", budget="1")
        vendor, key = re.split("[-:]", model)[0], await create_key(gateway.store, "acme")
        url = gateway.url + "/v1" * (vendor == "openai")
        client = sim.clients[vendor].with_options(base_url=url, api_key=key)
        await talk_twice(client, model, streamed)
        spent = (await client.get(f"{gateway.url}/v1/earmark/remaining", cast_to=object))["tenant"]["spent"]
    assert (Decimal(spent), len(sim.exchanges)) == (sim.bill, 2)


async def talk_twice(client, model, streamed):
    messages = [{"role": "user", "content": "Go."}]
    for _ in range(2):
        text = await ask(client, model, messages, streamed)
        assert text == "Done \ufffd"
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Again."}]


@streamed_or_not
async def test_a_large_integer_stays_exact_also_when_replayed(serve, model, streamed):
    got = []

    def refund(order: int) -> str:
        got.append(order)
        return "Refunded."

    sim, runtime = await serve([use("refund", order=LARGE), "Done.", "Again."])
    agent = Agent(model, tools=[refund])
    first = await run(runtime, agent, streamed)
    await run(runtime, agent, streamed, history=first.messages)
    assert got == [LARGE]
    assert all(str(LARGE) in exchange.prompt.text for exchange in sim.exchanges[1:])


async def test_a_large_integer_passes_a_scoped_client_both_ways(serve):
    sim, runtime = await serve([use("refund", order=LARGE)])
    tools = [{"name": "refund", "input_schema": {"type": "object", "properties": {"order": {"maximum": LARGE}}}}]
    async with runtime.envelope("1") as branch:
        reply = await branch.client("anthropic").messages.create(
            model="claude-sonnet-4-6", max_tokens=100, tools=tools, messages=[{"role": "user", "content": "Go."}]
        )
    assert (reply.content[0].input, sim.exchanges[0].body["tools"]) == ({"order": LARGE}, tools)


async def test_broken_streamed_arguments_do_not_run_the_tool_on_its_defaults(serve, model):
    def delete(folder: str = "/") -> str:
        pytest.fail("It ran.")

    sim, runtime = await serve([Say(tool_calls=[("delete", '{"folder": "/tm')]), "Sorry."])
    assert (await run(runtime, Agent(model, tools=[delete]), True)).output == "Sorry."
    assert not sim.rejections
