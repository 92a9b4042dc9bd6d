"""Billing with a prompt cache. Inputs cost $3 a million, reads $0.30, writes $3.75 and long writes $6."""

from decimal import Decimal

import anthropic
import pytest

from earmark.orchestrator.testing.script import Fault, Say
from earmark.orchestrator.testing.simulator import Rates, Simulator

BRIEF = "x" * 7984  # 2,000 tokens as a message
ASK = {"role": "user", "content": "y" * 384}  # 100 tokens
SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
FREE_OUTPUT = Rates(output="0")


def microdollars(sim):
    return [exchange.cost * 10**6 for exchange in sim.exchanges]


async def claude(sim, marker=None, *, brief=BRIEF, messages=(ASK,), model="m", **options):
    system = [{"type": "text", "text": brief, "cache_control": marker}]
    create = sim.clients["anthropic"].messages.create
    return (await create(model=model, max_tokens=99, system=system, messages=messages, **options)).usage


async def gpt(sim, messages=(ASK,), **options):
    return (
        await sim.clients["openai"].responses.create(model="m", instructions=BRIEF, input=messages, **options)
    ).usage


async def test_anthropic_writes_and_reads_only_up_to_a_marker():
    async with Simulator(rates=FREE_OUTPUT, caching=True) as sim:
        usages = [await claude(sim, marker) for marker in (None, SHORT, SHORT, None)]
    split = [(each.input_tokens, each.cache_creation_input_tokens, each.cache_read_input_tokens) for each in usages]
    assert split == [(2100, 0, 0), (100, 2000, 0), (100, 0, 2000), (2100, 0, 0)]
    assert microdollars(sim) == [6300, 7500 + 300, 600 + 300, 6300]
    assert (sim.exchanges[2].input_tokens, sim.exchanges[2].cached_tokens) == (2100, 2000)


async def test_top_level_marker_follows_a_growing_transcript():
    async with Simulator(rates=FREE_OUTPUT, caching=True) as sim:
        await claude(sim, cache_control=SHORT)
        await claude(sim, messages=[ASK, ASK], cache_control=SHORT, tool_choice={"type": "none"})
        await claude(sim, SHORT)
    assert microdollars(sim) == [7875, 630 + 375, 7500 + 300]


async def test_each_ttl_has_its_own_write_rate():
    async with Simulator(rates=FREE_OUTPUT, caching=True) as sim:
        written = (await claude(sim, LONG, cache_control=SHORT)).cache_creation
    assert (written.ephemeral_1h_input_tokens, written.ephemeral_5m_input_tokens) == (2000, 100)
    assert microdollars(sim) == [12000 + 375]


async def test_prefix_must_reach_the_minimum():
    async with Simulator(caching=True) as sim:
        usages = [await claude(sim, SHORT, brief="x" * 4 * (size - 4)) for size in (1023, 1024)]
    assert [usage.cache_creation_input_tokens for usage in usages] == [0, 1024]


async def test_another_model_an_edit_or_a_rejected_write_misses():
    async with Simulator([Fault(529), "a", "b", "c"], caching=True) as sim:
        with pytest.raises(anthropic.APIStatusError):
            await claude(sim, SHORT)
        await claude(sim, SHORT)
        await claude(sim, SHORT, model="other")
        await claude(sim, SHORT, brief=BRIEF + "!")
    assert [exchange.cached_tokens for exchange in sim.exchanges] == [0] * 4


async def test_openai_caches_any_shared_prefix_unasked():
    async with Simulator(rates=FREE_OUTPUT, caching=True) as sim:
        await gpt(sim)
        usage = await gpt(sim, "z" * 384)
    details = usage.input_tokens_details
    assert (usage.input_tokens, details.cached_tokens, details.cache_write_tokens) == (2100, 2000, 100)
    assert microdollars(sim) == [7875, 600 + 375]


async def test_chat_caches_at_the_given_rates():
    messages = [{"role": "developer", "content": BRIEF}]
    async with Simulator(rates=Rates("1", "0", cache_read="0.05", cache_write="1"), caching=True) as sim:
        for _ in range(2):
            reply = await sim.clients["openai"].chat.completions.create(model="m", messages=messages)
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (2000, 2000)
    assert microdollars(sim) == [2000, 100]


@pytest.mark.parametrize(
    ("options", "point", "cost"),
    [
        ({"ttl": "12h"}, None, 2200 * 6),
        ({"mode": "explicit"}, None, 2200 * 3),
        ({"mode": "explicit"}, {"mode": "explicit"}, 7875 + 300),
        ({}, {"mode": "explicit", "ttl": "12h"}, 2100 * 6 + 375),
    ],
)
async def test_openai_cache_options_set_what_is_written(options, point, cost):
    part = {"type": "input_text", "text": ASK["content"], "prompt_cache_breakpoint": point}
    async with Simulator(rates=FREE_OUTPUT, caching=True) as sim:
        await gpt(sim, [{"role": "user", "content": [part]}, ASK], prompt_cache_options=options)
    assert microdollars(sim) == [cost]


async def test_overridden_input_bounds_the_cached_part():
    async with Simulator([Say("a", input_tokens=40)], rates=FREE_OUTPUT, caching=True) as sim:
        assert (await claude(sim, SHORT)).input_tokens == 0
    assert microdollars(sim) == [150]


async def test_without_caching_all_input_is_plain():
    async with Simulator(rates=FREE_OUTPUT) as sim:
        for _ in range(2):
            await claude(sim, LONG)
            await gpt(sim)
    assert sim.bill == 4 * Decimal("0.0063")
