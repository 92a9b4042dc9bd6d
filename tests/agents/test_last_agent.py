import pickle

import pytest

from earmark.agents import Agent, Approve, Wait, tool
from earmark.orchestrator import Runtime, SetupError
from earmark.orchestrator.testing import ScriptedModel, use


@tool(approval=True)
def refund() -> str:
    return "Refunded."


def desk(*moves):
    refunds = Agent(ScriptedModel(moves), name="refunds", tools=[refund])
    billing = Agent(ScriptedModel([use("hand_over_to_refunds")]), name="billing", handoffs=[refunds])
    triage = Agent(ScriptedModel([use("hand_over_to_billing"), "Triage."]), name="triage", handoffs=[billing])
    refunds.handoffs = [triage]
    return triage, refunds


async def test_the_next_turn_goes_to_whoever_took_over():
    triage, refunds = desk("Which order?", "Done.", use("hand_over_to_triage"))
    result = await Runtime().run(triage, "Refund me.", "5")
    assert result.last_agent is refunds is triage.find(result.last_agent_name)
    for answer, last in (("Done.", refunds), ("Triage.", triage)):
        result = await Runtime().run(result.last_agent, "Next.", "5", history=result.messages)
        assert (result.output, result.last_agent) == (answer, last)


async def test_the_last_agent_is_known_while_waiting_after_a_resume_and_once_finished(location):
    triage, refunds = desk(use("refund"), "Done.")
    async with Runtime(store=location) as runtime:
        for decision, status in ((Wait(), "waiting"), (Approve(), "complete"), (Wait(), "complete")):
            result = await runtime.run(triage, "Refund me.", "5", run_id="r", approver=lambda _, said=decision: said)
            assert (result.status, result.last_agent) == (status, refunds)


async def test_a_pickled_result_keeps_the_name_and_not_the_agent():
    triage, _ = desk("Done.")
    result = pickle.loads(pickle.dumps((await Runtime().run(triage, "Refund me.", "5")).agents[0]))
    assert result.last_agent_name == "refunds"
    with pytest.raises(LookupError, match="find"):
        _ = result.last_agent


def test_an_unknown_name_is_refused_with_those_that_there_are():
    with pytest.raises(SetupError, match="refunds, billing, triage"):
        desk()[0].find("sales")
