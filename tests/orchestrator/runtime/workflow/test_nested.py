import asyncio
from decimal import Decimal
from typing import Literal

import pytest

from earmark.agents import Agent, Approve, Context, Planner, Synthesizer, Wait, Worker, tool
from earmark.orchestrator import Envelope, Runtime, Workflow
from earmark.orchestrator.testing import Fault, Say, ScriptedModel, use


def team(model, *tools, **options):
    return Workflow(
        Planner(model),
        Worker(model, tools=tools),
        Synthesizer(model, **options),
        name="team",
        description="Researches.",
    )


def playing(work=lambda prompt: "Found it.", answer="The answer."):
    def script(prompt):
        if "team" in prompt.tools:
            return f"Lead: {prompt.lines[-1].text}" if prompt.step else use("team", task="Look into it")
        if prompt.task.startswith("Plan"):
            return {"tasks": ["First", "Second"]}
        return answer if prompt.task.startswith("Task:") else work(prompt)

    return script


async def test_workflows_run_side_by_side_each_within_its_share(serve, model):
    def read(page: int) -> str:
        return f"Page {page}. " + "fact " * 2_000

    endless = playing(lambda prompt: "Notes." if "last reply" in prompt.text else use("read", page=prompt.step))
    simulator, runtime = await serve(endless)
    async with runtime.envelope("5") as run:
        results = await asyncio.gather(*(run.run(team(model, read), "Go.", usd="0.60") for _ in range(2)))
        assert run.available == 5 - simulator.bill
    for result in results:
        assert result.output == result.text == "The answer." and not result.completed and "Missing" in result.message
        assert Decimal("0.2") < result.spent <= Decimal("0.60")


@pytest.mark.parametrize("envelope", ["2", Envelope.uncapped()])
async def test_a_workflow_without_a_share_has_what_is_left(envelope):
    async with Runtime().envelope(envelope) as run:
        result = await run.run(team(ScriptedModel(playing())), "Go.")
    assert result.completed and result.output == "The answer." and result.share == run.share


async def test_a_share_that_is_too_small_is_a_result_and_costs_nothing():
    async with Runtime().envelope("2") as run:
        result = await run.run(team(ScriptedModel(playing())), "Go.", usd="0.01")
    assert (result.stop_reason, result.output, run.spent) == ("envelope_too_small", None, 0)


async def test_an_agent_reads_the_findings_of_a_workflow_whose_synthesis_failed():
    model = ScriptedModel(playing(answer=Fault(400)))
    result = await Runtime().run(Agent(model, tools=[team(model).as_tool(usd="1")]), "Go.", "3")
    assert result.output.startswith("Lead: [Incomplete: stopped by provider_rejected") and "Found it." in result.output
    assert "agent/team/worker-2" in [agent.path for agent in result.agents]


async def test_a_tool_that_times_out_keeps_what_its_workflow_had_found():
    model = ScriptedModel(playing(lambda prompt: Say("Found it.", delay_s=60 * prompt.task.endswith("Second"))))

    @tool(name="team", timeout_s=0.3)
    async def research(task: str, context: Context) -> str:
        return (await context.spawn(team(model), task)).report

    assert "Found it." in (await Runtime().run(Agent(model, tools=[research]), "Go.", "5")).output


async def test_a_workers_workflow_waits_and_resumes_without_buying_anything_twice(serve, claude, location):
    sent = []

    @tool(approval=True)
    def send() -> str:
        sent.append(1)
        return "Sent."

    inner = playing(lambda prompt: use("send") if prompt.task.endswith("Second") and not prompt.step else "Found it.")
    simulator, runtime = await serve(inner, store=location)
    outer = team(claude, team(claude, send).as_tool())
    result = await runtime.run(outer, "Go.", "12", run_id="r", approver=lambda _: Wait())
    assert result.status == "waiting" and result.waiting[0].agent.endswith("/team/worker-2") and not sent
    result = await runtime.run(outer, "Go.", "12", run_id="r", approver=lambda _: Approve())
    assert (result.status, result.output, sent) == ("complete", "The answer.", [1, 1])
    assert len(result.calls) == 2 + 2 * (2 + 5) and result.spent == simulator.bill


async def test_a_finished_workflow_is_handed_back_with_its_typed_answer(location):
    model = ScriptedModel(playing(answer={"value": "yes"}))
    async with Runtime(store=location) as runtime:
        for _ in range(2):
            async with runtime.envelope("3", run_id="r") as run:
                for task in ("One.", "Two."):
                    assert (await run.run(team(model, output_type=Literal["yes", "no"]), task)).output == "yes"
    assert model.calls == 8
