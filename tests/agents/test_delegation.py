import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

from earmark.agents import Agent, Context
from earmark.guards import Limits
from earmark.orchestrator import Price, RunNotPermitted, Runtime, SetupError
from earmark.orchestrator.testing import Fault, Say, ScriptedModel, use

FREE = Price(0, 0)


def relaying(move):
    """A free model that makes one move, and then answers with what its tools said."""

    def script(prompt):
        return " | ".join(line.text for line in prompt.lines if line.role == "tool") if prompt.step else move

    return ScriptedModel(script, price=FREE)


async def dig(page: int) -> str:
    return f"FACT-{page}"


async def test_an_agent_as_a_tool_spends_from_its_caller_and_answers_it(serve, model):
    sim, runtime = await serve([use("expert", task="Why?"), "Because.", "Done."])
    expert = Agent(model, name="expert", instructions="Be expert.")

    result = await runtime.run(Agent(model, name="boss", tools=[expert.as_tool(usd="0.40")]), "SECRET goal", "1")

    boss, helper = result.agents
    assert (helper.path, helper.share, helper.spent) == ("boss/expert", Decimal("0.40"), sim.exchanges[1].cost)
    assert boss.spent == result.spent == sim.bill
    assert sim.exchanges[1].prompt.text == "Be expert.\nWhy?"
    assert sim.exchanges[2].prompt.lines[-1].text == "Because."


async def test_helpers_of_one_turn_run_together_on_equal_parts_and_leave_one_for_the_caller():
    everyone = asyncio.Barrier(3)

    async def script(prompt):
        await asyncio.wait_for(everyone.wait(), 5)
        return prompt.task

    expert = Agent(ScriptedModel(script), name="expert")
    boss = Agent(relaying(Say(tool_calls=[("expert", {"task": task}) for task in "abc"])), tools=[expert.as_tool()])

    result = await Runtime().run(boss, "Go.", "1")

    assert result.output == "a | b | c"
    assert [agent.share for agent in result.agents[1:]] == [Decimal("0.25")] * 3
    assert len({agent.path for agent in result.agents}) == 4


async def test_a_runaway_helper_stops_at_its_share_and_hands_over_its_findings():
    def script(prompt):
        return Say(tool_calls=[("dig", {"page": prompt.step})], output_tokens=1000)

    digger = Agent(ScriptedModel(script), name="digger", tools=[dig], max_tokens=1000)
    boss = Agent(relaying(use("digger", task="Dig.")), tools=[digger.as_tool(usd="0.10")])

    result = await Runtime().run(boss, "Go.", "1")

    assert result.status == "complete"
    assert result.output.startswith("[Incomplete: stopped by agent_budget_exceeded.]")
    assert "FACT-2" in result.output
    assert result.spent <= Decimal("0.10")


async def test_a_share_that_the_caller_cannot_afford_is_a_tool_error():
    expert = Agent(ScriptedModel(), name="expert")
    result = await Runtime().run(Agent(relaying(use("expert", task="?")), tools=[expert.as_tool(usd=5)]), "Go.", "1")
    assert "needs up to $5.0000 for the share of expert" in result.output
    assert expert.model.calls == 0


async def test_a_caller_that_is_stopped_hands_over_what_its_helper_had_found(until):
    digger = Agent(ScriptedModel([use("dig", page=1), Fault("hang")]), name="digger", tools=[dig])
    boss = Agent(relaying(use("digger", task="Dig.")), tools=[digger.as_tool()])

    async with Runtime().stream(boss, "Go.", "1") as run:
        await until(lambda: digger.model.calls == 2)
        run.cancel()
        result = await run.result()

    assert "FACT-1" in result.agents[1].text
    assert "FACT-1" in result.text


async def test_helpers_nest_on_halving_shares_until_the_depth_limit():
    async def delegate(context: Context) -> str:
        return (await context.spawn(agent, "Deeper.")).text

    agent = Agent(relaying(use("delegate")), name="a", tools=[delegate])

    result = await Runtime(limits=Limits(max_depth=4)).run(agent, "Go.", "8")

    shares = [(each.path, each.share) for each in result.agents]
    assert shares == [("a", None), ("a/a", 4), ("a/a/a", 2), ("a/a/a/a", 1)]
    assert "4 levels deep; raise max_depth" in result.output


async def test_a_branch_has_no_more_helpers_open_than_its_width_limit():
    helper = Agent(ScriptedModel(lambda prompt: Say("Hi", delay_s=0.001)))

    async def fan_out(context: Context) -> list[str]:
        helpers = (context.spawn(helper, "Go.", usd="0.20") for _ in range(4))
        ends = await asyncio.gather(*helpers, return_exceptions=True)
        later = await context.spawn(helper, "Go.")
        return [end.reason if isinstance(end, RunNotPermitted) else end.text for end in (*ends, later)]

    boss = Agent(relaying(use("fan_out")), tools=[fan_out], limits=Limits(max_children=2))
    result = await Runtime().run(boss, "Go.", "1")
    assert result.output == '["Hi","Hi","max_children_exceeded","max_children_exceeded","Hi"]'


@pytest.mark.parametrize("link", ["tool", "handoff"])
async def test_an_unpriced_model_anywhere_in_the_team_fails_before_any_call(serve, claude, link):
    sim, runtime = await serve()
    other = Agent("anthropic:claude-sonet-4-6", name="other")
    agent = Agent(claude, tools=[other.as_tool()]) if link == "tool" else Agent(claude, handoffs=[other])
    with pytest.raises(RunNotPermitted, match="not in the price list"):
        await runtime.run(agent, "Go.", "1")
    assert not sim.exchanges


async def test_a_handoff_carries_the_transcript_to_another_agent_and_api(serve, claude, model):
    handing = Say("Over to billing.", [("hand_over_to_billing", {})], thinking_tokens=50)
    sim, runtime = await serve([handing, use("dig", page=1), "Refunded."])
    billing = Agent(model, name="billing", instructions="You do billing.", tools=[dig])

    result = await runtime.run(Agent(claude, instructions="You triage.", handoffs=[billing]), "Refund me.", "1")

    after = sim.exchanges[1].prompt
    assert (after.instructions, after.tools, after.task) == ("You do billing.", ("dig",), "Refund me.")
    assert "Over to billing." in after.text
    assert (result.output, result.spent) == ("Refunded.", sim.bill)


async def test_agents_that_hand_over_to_each_other_for_ever_are_stopped():
    model = ScriptedModel(lambda prompt: use(prompt.tools[0]))
    ping, pong = Agent(model, name="ping"), Agent(model, name="pong")
    ping.handoffs, pong.handoffs = [pong], [ping]
    assert (await Runtime().run(ping, "Go.", "5")).agents[0].stop_reason == "prompt_loop"


async def test_a_successors_repairs_are_limited_even_if_its_predecessor_used_some():
    successor = Agent(ScriptedModel(" "), name="next", repairs=0)
    first = Agent(ScriptedModel([" ", use("hand_over_to_next")]), handoffs=[successor])
    result = await Runtime().run(first, "Go.", "5")
    assert (result.agents[0].stop_reason, successor.model.calls) == ("invalid_output", 1)


async def test_a_handoff_cannot_change_the_type_of_the_output():
    class Ticket(BaseModel):
        number: int

    chatty = Agent(ScriptedModel(lambda prompt: {"number": 1} if prompt.schema else "Hello."), name="chatty")
    first = Agent(ScriptedModel([use("hand_over_to_chatty")]), output_type=Ticket, handoffs=[chatty])
    with pytest.raises(SetupError, match="needs the same output_type"):
        await Runtime().run(first, "Go.", "5")
    assert first.model.calls == 0
