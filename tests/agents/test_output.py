from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.orchestrator import Runtime, SetupError, Workflow
from earmark.orchestrator.testing import ScriptedModel, use


class Verdict(BaseModel):
    score: int = Field(ge=0, le=10)
    note: str = ""


@dataclass
class Point:
    x: int


class Tree(BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("kind", "said", "parsed"),
    [
        (Verdict, {"score": 7}, Verdict(score=7)),
        (Point, '```json\n{"x": 1}\n```', Point(1)),
        (list[Point], {"value": [{"x": 1}]}, [Point(1)]),
        (bool, {"value": False}, False),
        (Literal["yes", "no"], {"value": "no"}, "no"),
        (Verdict | None, {"value": None}, None),
        (dict[str, int], {"a": 1}, {"a": 1}),
        (Tree, {"children": [{"children": []}]}, Tree(children=[Tree(children=[])])),
    ],
)
async def test_the_output_has_the_type_that_was_asked_for(serve, model, kind, said, parsed):
    sim, runtime = await serve([said])

    result = await runtime.run(Agent(model, output_type=kind), "Go.", "1")

    assert (result.status, result.output) == ("complete", parsed)
    prompt = sim.exchanges[0].prompt
    assert prompt.schema or "follows this schema" in prompt.instructions


async def test_a_repair_says_what_was_wrong_and_is_metered(serve, model):
    sim, runtime = await serve(["Seven.", {"score": 70}, {"score": 7}])

    result = await runtime.run(Agent(model, output_type=Verdict), "Go.", "1")

    assert result.output == Verdict(score=7)
    assert "score: Input should be less than or equal to 10" in sim.exchanges[2].prompt.lines[-1].text
    assert [call.charge for call in result.calls] == [exchange.cost for exchange in sim.exchanges]
    assert {call.kind for call in result.calls} == {"structured"}


@pytest.mark.parametrize("repairs", [0, 2])
async def test_repairs_run_out_and_the_last_words_are_kept(repairs):
    model = ScriptedModel("Seven.")
    result = await Runtime().run(Agent(model, output_type=Verdict, repairs=repairs), "Go.", "1")
    assert (result.agents[0].stop_reason, result.output, result.text) == ("invalid_output", None, "Seven.")
    assert model.calls == 1 + repairs


async def test_an_empty_answer_goes_back(serve, model):
    sim, runtime = await serve(["  ", "Here it is."])
    assert (await runtime.run(Agent(model), "Go.", "1")).output == "Here it is."
    assert not sim.rejections


async def test_a_roles_own_check_sends_an_answer_back():
    class Generous(Agent):
        output_type = Verdict

        async def check(self, output, context):
            if output.score < context.deps:
                raise ValueError("Be kinder.")

    model = ScriptedModel(lambda prompt: {"score": 9 if "Be kinder." in prompt.text else 1})
    assert (await Runtime().run(Generous(model), "Go.", "1", deps=5)).output == Verdict(score=9)


async def test_tools_and_a_typed_answer_go_together(serve, model):
    async def rate() -> int:
        return 4

    _, runtime = await serve([use("rate"), {"score": 4}])
    assert (await runtime.run(Agent(model, tools=[rate], output_type=Verdict), "Go.", "1")).output == Verdict(score=4)


async def test_every_role_of_a_workflow_has_a_typed_output_with_repairs():
    planner = Planner(ScriptedModel(["Let me think.", {"tasks": ["measure"]}]))
    worker = Worker(ScriptedModel(["Three.", {"x": 3}]), output_type=Point)
    judge = ScriptedModel(lambda prompt: {"score": 3} if prompt.step and '{"x":3}' in prompt.task else "Hmm.")

    result = await Runtime().run(Workflow(planner, worker, Synthesizer(judge, output_type=Verdict)), "Go.", "2.50")

    plan, point, verdict = (agent.output for agent in result.agents)
    assert (plan.tasks[0].task, point, verdict) == ("measure", Point(3), Verdict(score=3))
    assert (result.status, result.output, len(result.calls)) == ("complete", verdict, 6)


async def test_a_type_with_no_schema_fails_before_any_call():
    with pytest.raises(SetupError, match="has no JSON schema"):
        await Runtime().run(Agent(ScriptedModel(), output_type=ScriptedModel), "Go.", "1")


async def test_a_union_is_read_as_the_member_that_fits_and_restored_as_it(serve, model):
    class Price(BaseModel):
        usd: int

    class Doubt(BaseModel):
        ask: str

    simulator, runtime = await serve([{"value": {"ask": "How large?"}}], store=":memory:")
    for _ in range(2):
        result = await runtime.run(Agent(model, output_type=Price | Doubt), "Quote.", "1", run_id="r")
        assert result.output == Doubt(ask="How large?") and not simulator.rejections
