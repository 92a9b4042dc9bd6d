from decimal import Decimal

import pytest

from earmark.agents import Agent, tool
from earmark.guards import Refusal
from earmark.orchestrator import CallRefused, Price, Runtime
from earmark.orchestrator.testing import Say, ScriptedModel, use


def searcher(move, **options):
    searched = []

    @tool(usd="0.03")
    async def search(page: int) -> str:
        searched.append(page)
        if page < 0:
            raise LookupError("no such page")
        return f"hit {page}"

    model = ScriptedModel(lambda prompt: prompt.lines[-1].text if prompt.step else move, price=Price(0, 0))
    return Agent(model, tools=[search], **options), searched


async def test_a_priced_tool_is_held_and_settled_like_a_model_call(books):
    agent, _ = searcher(use("search", page=1))
    result = await Runtime(observer=books).run(agent, "Go.", "1")
    paid = books.settlements[1]
    assert (paid.provider, paid.model, paid.basis) == ("tool", "search", "measured")
    assert books.reserved[1].worst_case == paid.charge == result.spent == Decimal("0.03")


async def test_calls_at_once_cannot_pass_the_cap():
    agent, searched = searcher(Say(tool_calls=[("search", {"page": n}) for n in range(20)]))
    result = await Runtime().run(agent, "Go.", "0.10")
    assert (len(searched), result.spent) == (3, Decimal("0.09"))
    assert "needs up to $0.0300" in result.output


async def test_a_call_that_fails_is_charged_as_assumed():
    agent, _ = searcher(use("search", page=-1))
    result = await Runtime().run(agent, "Go.", "1")
    assert (result.output, result.assumed) == ("LookupError: no such page", Decimal("0.03"))


async def test_bad_arguments_cost_nothing():
    agent, _ = searcher(use("search", page="first"))
    assert (await Runtime().run(agent, "Go.", "1")).spent == 0


async def test_the_last_allowed_step_may_still_use_its_tool():
    agent, _ = searcher(use("search", page=1), max_steps=1)
    assert "hit 1" in (await Runtime().run(agent, "Go.", "1")).text


@pytest.mark.parametrize("by", ["guard", "observer"])
async def test_a_priced_tool_can_be_refused(books, by):
    def veto(reservation, run):
        if reservation.kind == "tool":
            raise CallRefused("no_paid_tools")

    books.reserving = veto
    guards = [lambda call: Refusal("no_paid_tools") if call.kind == "tool" else None]
    agent, searched = searcher(use("search", page=1))

    result = await (Runtime(guards=guards) if by == "guard" else Runtime(observer=books)).run(agent, "Go.", "1")

    assert (searched, result.spent) == ([], 0)
    assert "no_paid_tools" in result.output


async def test_a_paid_result_survives_an_observer_that_fails_to_record_it(books):
    books.settled = lambda settlement, run: 1 / (settlement.kind != "tool")
    agent, _ = searcher(use("search", page=1))
    result = await Runtime(observer=books).run(agent, "Go.", "1")
    assert (result.agents[0].stop_reason, result.spent) == ("observer_failed", Decimal("0.03"))
    assert "hit 1" in result.text
