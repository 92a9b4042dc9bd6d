from decimal import Decimal

from earmark.orchestrator.testing import Rates


def script(prompt):
    return {"tasks": ["Costs"]} if prompt.schema else "Done."


def test_patient_takes_the_flex_tier(earmark, provider):
    simulator = provider(script, rates=Rates("2", "10"))
    run = earmark("run", "Compare", "--budget", 1, "--model", "openai:gpt-6.1-sol", "--patient", "--json").json
    assert {each.tier for each in simulator.exchanges} == {"flex"} and Decimal(run["spent"]) == simulator.bill


def test_patient_says_when_there_is_no_flex_tier(earmark, provider, claude):
    provider(script)
    assert "has no flex tier" in earmark("run", "Compare", "--budget", 1, "--model", claude, "--patient").output
