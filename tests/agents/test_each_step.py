import asyncio
from dataclasses import replace

import pytest

from earmark.agents import Agent, Approve, Context, Planner, Synthesizer, Wait, Worker, tool
from earmark.orchestrator import RunNotPermitted, Runtime, SetupError, Workflow
from earmark.orchestrator.testing import Say, ScriptedModel, use


class Personal:
    async def system_prompt(self, context):
        await asyncio.sleep(0)
        return await context.deps()


async def test_an_async_system_prompt_reaches_the_model_and_its_successor():
    async def load():
        return "Serve Ada."

    kind = type("Helper", (Personal, Agent), {})
    second = kind(ScriptedModel(lambda prompt: prompt.instructions), name="second")
    first = kind(ScriptedModel(lambda prompt: use("hand_over_to_second")), handoffs=[second])
    assert (await Runtime().run(first, "Hi", "1", deps=load)).output == "Serve Ada."


async def test_a_workflow_is_funded_for_its_async_system_prompts():
    async def load():
        return "word " * 100_000

    model = ScriptedModel()
    team = Workflow(Planner(model), Worker(model), type("Writer", (Personal, Synthesizer), {})(model))
    with pytest.raises(RunNotPermitted, match="Synthesis needs"):
        await Runtime().run(team, "Hi", "0.30", deps=load)
    assert model.calls == 0


async def test_a_system_prompt_that_hangs_ends_at_the_deadline():
    agent = type("Helper", (Personal, Agent), {})(ScriptedModel())
    result = await Runtime().run(agent, "Hi", "1", deps=asyncio.Event().wait, deadline_s=0.05)
    assert result.agents[0].stop_reason == "deadline_exceeded"


def log_in(context: Context) -> str:
    context.deps.append("in")
    return "Logged in."


def refund(context: Context) -> str:
    context.deps.append("refunded")
    return "Refunded."


class Clerk(Agent):
    tools = (log_in, refund)

    async def choose_tools(self, tools, context):
        return [each for each in tools if (each.name == "log_in") != bool(context.deps)]


async def test_a_tool_that_was_not_offered_is_not_run(serve, model):
    offered, moves, done = [], iter(["refund", "log_in", "refund"]), []

    def script(prompt):
        offered.append(prompt.tools)
        return Say("Done.") if prompt.step == 3 else replace(use(next(moves)), thinking_tokens=500)

    simulator, runtime = await serve(script)
    result = await runtime.run(Clerk(model), "Refund me.", "1", deps=done)
    assert offered == [("log_in",), ("log_in",), ("refund",), ("refund",)] and done == ["in", "refunded"]
    assert result.output == "Done." and not simulator.rejections and result.spent == simulator.bill


async def test_the_same_tools_in_any_order_cost_nothing_more(serve, model):
    class Shuffling(Agent):
        def choose_tools(self, tools, context):
            return [replace(each) for each in tools][:: (-1) ** context.step]

    bills = []
    for kind in (Agent, Shuffling):
        simulator, runtime = await serve([*[replace(use("refund"), thinking_tokens=300)] * 3, "Done."])
        await runtime.run(kind(model, tools=[log_in, refund], instructions="rule " * 3_000), "Go.", "5", deps=[])
        bills.append(simulator.bill)
    assert bills[0] == bills[1]


async def test_a_larger_tool_list_is_within_the_bound(serve, model):
    class Growing(Agent):
        def choose_tools(self, tools, context):
            return [*tools, replace(tools[0], name="extra", description="word " * 9_000)][: context.step + 1]

    simulator, runtime = await serve([use("log_in"), use("extra"), "Done."])
    result = await runtime.run(Growing(model, tools=[log_in]), "Go.", "5", deps=(done := []))
    assert done == ["in", "in"] and result.spent == simulator.bill
    assert 9_000 < result.calls[1].usage.input_tokens <= result.calls[1].input_bound


async def test_a_handoff_that_was_not_offered_does_not_happen():
    class Alone(Agent):
        def choose_tools(self, tools, context):
            return []

    other = Agent(ScriptedModel("The other."), name="other")
    agent = Alone(ScriptedModel([use("hand_over_to_other"), "Me."]), handoffs=[other], tool_choice="required")
    assert (await Runtime().run(agent, "Go.", "1")).output == "Me."


async def test_a_resumed_step_has_the_tools_that_it_was_offered(serve, claude, location):
    @tool(approval=True, name="refund")
    def approved_refund(context: Context) -> str:
        return refund(context)

    simulator, runtime = await serve([use("log_in"), use("refund"), "Done."], store=location)
    agent = Clerk(claude, tools=[log_in, approved_refund])
    await runtime.run(agent, "Go.", "1", run_id="r", deps=[], approver=lambda _: Wait())
    result = await runtime.run(agent, "Go.", "1", run_id="r", deps=(done := []), approver=lambda _: Approve())
    assert done == ["refunded"] and result.output == "Done." and result.spent == simulator.bill


async def test_an_agent_with_a_deps_type_is_not_run_without_deps():
    model = ScriptedModel()
    with pytest.raises(SetupError, match="agent needs a list; give the run one as deps="):
        await Runtime().run(Agent(model, deps_type=list), "Go.", "1")
    assert model.calls == 0
