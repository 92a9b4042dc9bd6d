"""What a guard refused stays out of the answer, and raw findings stay out of `output`."""

import pytest

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.guards import Refusal
from earmark.orchestrator import Runtime, Workflow
from earmark.orchestrator.testing import Fault, Say, ScriptedModel, use

SSN = "SSN 000-00-0000"


def no_ssn(call):
    return Refusal("ssn_in_prompt") if SSN in call.prompt else None


async def look_up(page: int) -> str:
    return SSN if page else "The order is late."


def looking(prompt):
    if prompt.schema:
        return {"tasks": ["customer", "weather"]}
    if prompt.task.startswith("Task:"):
        return prompt.task
    return "It rains." if prompt.task.endswith("weather") else use("look_up", page=prompt.step)


async def test_refused_tool_result_is_only_in_the_raw_findings(location):
    agent, runtime = Agent(ScriptedModel(looking), tools=[look_up]), Runtime(store=location, guards=[no_ssn])
    for _ in range(2):
        result = await runtime.run(agent, "Help.", "1", run_id="run_1")
        assert (result.status, result.output, result.agents[0].stop_reason) == ("partial", None, "ssn_in_prompt")
        assert "The order is late." in result.text
        assert SSN not in result.text + result.agents[0].report
        assert SSN in result.findings


async def test_refused_words_of_the_model_are_left_out_too():
    model = ScriptedModel([Say(f"I have {SSN}.", [("look_up", {"page": 0})])])
    result = await Runtime(guards=[no_ssn]).run(Agent(model, tools=[look_up]), "Help.", "1")
    assert (result.output, result.text) == (None, "")


async def test_caller_goes_on_when_its_helper_is_refused():
    helper = Agent(ScriptedModel(looking), name="helper", tools=[look_up])
    model = ScriptedModel(lambda prompt: prompt.lines[-1].text if prompt.step else use("helper", task="Look."))
    result = await Runtime(guards=[no_ssn]).run(Agent(model, tools=[helper.as_tool()]), "Help.", "1")
    assert result.status == "complete"
    assert "The order is late." in result.output


@pytest.mark.parametrize("how", ["refused", "provider failed", "answered"])
async def test_synthesis_goes_on_without_what_a_guard_refuses(location, how):
    def script(prompt):
        if prompt.task.endswith("customer") and how != "refused":
            return f"It is {SSN}." if how == "answered" else Fault(400) if prompt.step else Say(SSN[:5], [first])
        return looking(prompt)

    class Leaky(Worker):
        def findings(self, messages):
            return SSN if how == "provider failed" else super().findings(messages)

    model, first = ScriptedModel(script), ("look_up", {"page": 0})
    workflow = Workflow(Planner(model), Leaky(model, tools=[look_up]), Synthesizer(model))
    result = await Runtime(store=location, guards=[no_ssn]).run(workflow, "Help.", "2")
    assert (result.status, result.agents[-1].stop_reason) == ("partial", "completed")
    assert "It rains." in result.output
    assert SSN not in result.output
    assert how == "refused" or "A guard refused the report of worker-1" in result.notes[0]


async def test_refused_report_stays_out_of_the_text_when_synthesis_then_fails():
    def script(prompt):
        return (
            SSN if prompt.task.endswith("customer") else Fault(400) if "Findings:" in prompt.task else looking(prompt)
        )

    model = ScriptedModel(script)
    workflow = Workflow(Planner(model), Worker(model), Synthesizer(model))
    result = await Runtime(guards=[no_ssn]).run(workflow, "Help.", "2")
    assert (result.status, result.output, result.text) == ("findings_only", None, "## worker-2: weather\nIt rains.")
