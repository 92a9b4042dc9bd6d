from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.orchestrator.testing import Fault, Rates, Say

GPT = "openai:gpt-6.1-sol"
SIM = {"rates": Rates("2", "10", "0.10"), "caching": True}


def tiers(sim):
    return ["flex" if each.tier == "flex" else "standard" for each in sim.exchanges]


@pytest.mark.parametrize("name", [GPT, "openai-chat:gpt-6.1-sol"])
async def test_a_patient_run_pays_half(serve, name):
    sim, runtime = await serve("An answer.", sim=SIM)
    usual, patient = [await runtime.run(Agent(name), "Explain", "1", patient=on) for on in (False, True)]
    assert tiers(sim) == ["standard", "flex"] and patient.notes == []
    assert (2 * patient.spent, usual.spent + patient.spent) == (usual.spent, sim.bill)


async def test_every_call_of_a_patient_workflow_takes_the_flex_tier(serve, library, kinds):
    job = library([60] * 4, 4_000)
    sim, runtime = await serve(job, sim=SIM)
    result = await runtime.run(job.team(GPT), "Report", "0.50", patient=True)
    assert set(tiers(sim)) == {"flex"} and "compacted" in kinds(result)
    assert Decimal("0.35") < result.spent == sim.bill <= Decimal("0.50")


async def test_without_capacity_a_call_takes_the_standard_tier_under_a_new_hold(serve, library, kinds):
    job, capacity = library([1]), iter([False, False, False, True])
    sim, runtime = await serve(job, sim=SIM | {"flex_capacity": lambda: next(capacity)})
    result = await runtime.run(job.agent(GPT, max_tokens=4_000), "Report", "5", patient=True)
    *_, refused, standard, _ = result.calls
    assert tiers(sim) == ["flex"] * 3 + ["standard", "flex"] and kinds(result) == ["left_flex"]
    assert (refused.charge, result.spent) == (0, sim.bill) and standard.worst_case >= refused.worst_case


async def test_a_flex_tier_that_is_busy_for_a_moment_is_asked_again(serve, library, kinds):
    job, capacity = library([1]), iter([False, False, True] * 2)
    sim, runtime = await serve(job, sim=SIM | {"flex_capacity": lambda: next(capacity)})
    result = await runtime.run(job.agent(GPT), "Report", "5", patient=True)
    assert (result.status, tiers(sim), kinds(result)) == ("complete", ["flex"] * 6, [])
    assert result.spent == sim.bill


async def test_a_flex_tier_that_never_has_capacity_costs_no_work(serve, library):
    job = library([30] * 4, 4_000)
    sim, runtime = await serve(job, sim=SIM | {"flex_capacity": False})
    usual, patient = [await runtime.run(job.team(GPT), f"Go {on}", "1", patient=on) for on in (False, True)]
    assert len(job.facts_in(patient.output)) >= 0.9 * len(job.facts_in(usual.output)) > 0
    assert usual.spent + patient.spent == sim.bill


async def test_a_flex_call_may_take_longer_than_the_usual_timeout(serve, skip_ahead):
    def slow(_):
        skip_ahead(1_500)
        return Say("An answer.", delay_s=0.01)

    sim, runtime = await serve(slow, sim=SIM)
    assert (await runtime.run(Agent(GPT), "Explain", "1", patient=True)).output == "An answer."
    assert tiers(sim) == ["flex"]


async def test_a_flex_call_that_hangs_leaves_time_for_the_standard_tier(serve, skip_ahead):
    moves = [Fault("hang"), "An answer."]

    def script(_):
        skip_ahead(650 * (len(moves) - 1))
        return moves.pop(0)

    sim, runtime = await serve(script, sim=SIM)
    result = await runtime.run(Agent(GPT), "Explain", "1", patient=True, deadline_s=900)
    assert (result.output, tiers(sim)) == ("An answer.", ["flex", "standard"]) and sim.bill <= result.spent


async def test_calls_near_the_deadline_take_the_standard_tier(serve, library, skip_ahead):
    job = library([6], before_page=lambda: skip_ahead(100))
    sim, runtime = await serve(job, sim=SIM)
    result = await runtime.run(job.agent(GPT), "Report", "5", patient=True, deadline_s=800)
    assert (result.status, tiers(sim)) == ("complete", ["flex"] * 5 + ["standard"] * 2)
    assert "too near for the flex tier" in result.notes[0]


async def test_the_result_says_when_there_is_no_flex_tier(serve, claude):
    sim, runtime = await serve()
    result = await runtime.run(Agent(claude), "Explain", "1", patient=True)
    assert result.notes == [f"{claude} has no flex tier, so its calls were made at the standard price."]
    assert result.spent == sim.bill
