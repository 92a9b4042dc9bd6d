"""The flex tier, and the dearer rates of a long context."""

import openai
import pytest

from earmark.orchestrator.testing import Rates, Simulator

APIS = {
    "responses": lambda client, **options: client.responses.create(model="m", input="Hello", **options),
    "chat": lambda client, **options: client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "Hello"}], **options
    ),
}


@pytest.mark.parametrize("ask", APIS.values(), ids=APIS)
async def test_flex_is_half_price_and_is_echoed(ask):
    async with Simulator() as sim:
        replies = [await ask(sim.clients["openai"], service_tier=tier) for tier in ("auto", "flex")]
    standard, flex = sim.exchanges
    assert [reply.service_tier for reply in replies] == [standard.tier, flex.tier] == ["default", "flex"]
    assert standard.cost == 2 * flex.cost > 0


@pytest.mark.parametrize("ask", APIS.values(), ids=APIS)
async def test_flex_without_capacity_is_an_unbilled_429_that_uses_no_move(ask):
    async with Simulator(["One.", "Two."], flex_capacity=iter([False, True]).__next__) as sim:
        with pytest.raises(openai.RateLimitError) as refused:
            await ask(sim.clients["openai"], service_tier="flex")
        assert (refused.value.code, sim.bill) == ("resource_unavailable", 0)
        await ask(sim.clients["openai"])
        await ask(sim.clients["openai"], service_tier="flex")
    assert [(each.tier, each.status) for each in sim.exchanges] == [("flex", 429), ("default", 200), ("flex", 200)]


async def test_a_long_context_reprices_the_whole_request():
    async with Simulator("Yes.", rates=Rates("1", "10", long_context=(100, Rates("2", "15")))) as sim:
        for size in (100, 101):
            await sim.clients["openai"].responses.create(model="m", input="x" * 4 * (size - 4))
    assert [exchange.cost * 10**6 for exchange in sim.exchanges] == [100 + 10, 202 + 15]
