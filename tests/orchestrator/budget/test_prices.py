from datetime import date
from decimal import Decimal

import pytest

from earmark.agents import Agent, Usage
from earmark.orchestrator import Price, RunNotPermitted, SetupError
from earmark.orchestrator._budget import catalog
from earmark.orchestrator._budget.money import to_usd
from earmark.orchestrator.testing import Fault, Rates, Say

DAY = date(2027, 1, 1)


def cost(model, usage, day=DAY):
    tariff = catalog.look_up(*model.split(":"), day)
    return to_usd(tariff.rates(usage.tier, usage.input_tokens).cost(usage))


@pytest.mark.parametrize(
    ("model", "usage", "usd"),
    [
        ("anthropic:claude-opus-4-6", Usage(159_223, 2_745, cache_write_tokens=159_217), "1.06376125"),
        ("anthropic:claude-sonnet-4-5", Usage(250_000, 0, cache_write_tokens=250_000), "1.875"),
        ("anthropic:claude-sonnet-4-5-20250929", Usage(200_000, 1_000), "0.615"),
        ("anthropic:claude-haiku-5-5", Usage(100_000, 10_000), "0.015"),
        ("anthropic:claude-haiku-5-5", Usage(100_001, 10_000), "0.0750005"),
        ("anthropic:claude-sonnet-5-6", Usage(30_000, 0, 10_000, 20_000, 10_000), "0.066"),
        ("anthropic:claude-sonnet-5-6", Usage(1_000, 0, web_searches=3), "0.032"),
        ("openai:gpt-6.1-sol", Usage(300_000, 10_000), "1.35"),
        ("openai:gpt-6.1-sol", Usage(10_000, 0, 0, 10_000, 10_000), "0.04"),
        ("openai:gpt-6.1-sol", Usage(10_000, 1_000, tier="priority"), "0.06"),
        ("openai:gpt-6.1-sol", Usage(10_000, 1_000, tier="flex"), "0.015"),
        ("openai:gpt-6.1-sol", Usage(10_000, 0, 8_000, 8_000), "0.0208"),
    ],
)
def test_listed_prices(model, usage, usd):
    assert cost(model, usage) == Decimal(usd)


def test_a_price_is_the_one_of_its_day():
    days = date(2026, 11, 30), date(2026, 12, 1)
    assert [cost("openai:gpt-5.6-sol", Usage(0, 10**6), day) for day in days] == [20, 30]


@pytest.mark.parametrize(
    "name",
    [
        "anthropic:claude-sonet-5-6",
        "anthropic:claude-sonnet-5-7",
        "anthropic:claude-sonnet-4-50",
        "anthropic:claude-opus-4-8-fast",
        "anthropic:claude-haiku-4-5-turbo",
        "anthropic:gpt-6-luna",
        "openai:gpt-5.6-sol-pro",
        "openai:gpt-4o-search-preview",
        "openai-chat:llama",
    ],
)
async def test_a_near_miss_is_refused_before_sending(serve, name):
    sim, runtime = await serve()
    async with runtime.envelope("10") as run:
        with pytest.raises(RunNotPermitted, match="fix the name, or give its price") as refused:
            await run.call(name, "Hello")
    assert refused.value.reason == "unknown_model_pricing"
    assert (sim.exchanges, sim.counts, run.calls) == ([], 0, [])


async def test_an_agents_misspelt_fallback_is_refused_before_its_first_call(serve, claude):
    sim, runtime = await serve()
    with pytest.raises(RunNotPermitted, match="the closest is claude-sonnet-5-6"):
        await runtime.run(Agent(claude, fallbacks=["anthropic:claude-sonet-5-6"]), "Go.", "1")
    assert not sim.exchanges


async def test_a_direct_calls_misspelt_fallback_is_never_sent(serve, claude):
    sim, runtime = await serve([Fault(400)])
    async with runtime.envelope("1") as run:
        with pytest.raises(RunNotPermitted, match="not in the price list"):
            await run.call(claude, "Hello", fallbacks=["anthropic:claude-sonet-5-6"])
    assert "claude-sonet-5-6" not in {exchange.body["model"] for exchange in sim.exchanges}


@pytest.mark.parametrize(
    ("name", "like"), [("claude-sonnet-5-6", "anthropic:claude-sonnet-5-6"), ("gpt-6-luna", "openai:gpt-6-luna")]
)
async def test_a_name_without_its_prefix_shows_the_fix(serve, name, like):
    _, runtime = await serve()
    with pytest.raises(SetupError, match=f"like {like}"):
        await runtime.run(Agent(name), "Go.", "1")


async def test_your_own_price_replaces_the_lists(serve, claude):
    script = [Say("Hi", input_tokens=10, output_tokens=100)]
    sim, runtime = await serve(script, sim={"rates": Rates("1", "2")}, prices={claude: Price("1", "2")})
    result = await runtime.run(Agent(claude), "Go.", "1")
    assert (result.spent, sim.bill, result.calls[0].prices) == (Decimal("0.00021"), Decimal("0.00021"), "override")


@pytest.mark.parametrize("bad", [{"input": "-1"}, {"output": "free"}, {"cache_read": -1}, {"context_window": 0}])
def test_a_bad_price_fails_at_construction(bad):
    with pytest.raises(ValueError, match=r"price|context window"):
        Price(**{"input": 1, "output": 1, **bad})


@pytest.mark.parametrize(
    ("name", "options", "per_input", "per_output"),
    [
        ("anthropic:claude-sonnet-5-6", {"extra_body": {"inference_geo": "global"}}, "2", "10"),
        ("anthropic:claude-sonnet-5-6", {}, "2.2", "11"),
        ("anthropic:claude-sonnet-5-6", {"cache": True}, "2.75", "11"),
        (
            "anthropic:claude-sonnet-5-6",
            {"extra_body": {"cache_control": {"type": "ephemeral", "ttl": "1h"}}},
            "4.4",
            "11",
        ),
        ("openai:gpt-6.1-sol", {}, "2.5", "10"),
        ("openai:gpt-6.1-sol", {"extra_body": {"service_tier": "priority"}}, "5", "20"),
        ("openai:gpt-6.1-sol", {"extra_body": {"service_tier": "flex"}}, "2.5", "10"),
        ("openai:gpt-6.1-sol", {"extra_body": {"prompt_cache_options": {"ttl": "12h"}}}, "4", "10"),
    ],
)
async def test_the_hold_is_at_the_dearest_rates_that_can_apply(serve, name, options, per_input, per_output):
    _, runtime = await serve()
    async with runtime.envelope("10") as run:
        await run.call(name, "Hello", max_tokens=1000, **options)
    [call] = run.calls
    assert call.worst_case * 10**6 == call.input_bound * Decimal(per_input) + 1000 * Decimal(per_output)
    assert call.prices.startswith("genai-prices 0.")


async def test_a_prompt_that_may_cross_a_threshold_is_held_at_the_higher_band(serve):
    _, runtime = await serve(sim={"counting": False})
    async with runtime.envelope("10") as run:
        await run.call("anthropic:claude-haiku-5-5", "word " * 21_000, max_tokens=1000)
    [call] = run.calls
    assert call.worst_case * 10**6 == (call.input_bound * Decimal("0.5") + 2500) * Decimal("1.1")


@pytest.mark.parametrize(
    ("name", "fields"),
    [("openai:gpt-6-luna", {"service_tier": "scale"}), ("anthropic:claude-haiku-4-5", {"speed": "fast"})],
)
async def test_an_unknown_tier_is_refused_even_under_a_ceiling(serve, name, fields):
    sim, runtime = await serve()
    async with runtime.envelope("10") as run:
        with pytest.raises(RunNotPermitted, match="no known price for the tier") as refused:
            await run.call(name, "Hello", extra_body=fields, ceiling="1")
    assert (refused.value.reason, sim.exchanges) == ("unknown_model_pricing", [])


@pytest.mark.parametrize(
    ("name", "tier"),
    [
        ("anthropic:claude-sonnet-5-6", "standard_only"),
        ("openai:gpt-6-luna", "default"),
        ("openai-chat:gpt-6-luna", "default"),
    ],
)
async def test_the_tier_is_pinned_so_that_no_account_setting_can_raise_it(serve, name, tier):
    sim, runtime = await serve()
    await runtime.run(Agent(name, extra_body={"service_tier": "auto"}), "Go.", "1")
    assert sim.exchanges[0].body["service_tier"] == tier
