import re
from decimal import Decimal


def test_four_workers_meet_four_fates_and_the_answer_arrives(earmark):
    outcome = earmark("demo", "--json")
    run = outcome.json
    assert (outcome.exit_code, run["simulated"], run["status"]) == (0, True, "partial")
    workers = [agent for agent in run["agents"] if agent["role"] == "worker"]
    assert [(worker["stop_reason"], Decimal(worker["assumed"]) > 0) for worker in workers] == [
        ("completed", False),
        ("prompt_loop", False),
        ("completed", True),
        ("agent_budget_exceeded", False),
    ]
    for finding in ("2.1 units", "grant of $2,000", "$9,000 to $14,000", "Owner 1 reports"):
        assert finding in run["output"]
    measured, bill, spent = (Decimal(run[name]) for name in ("measured", "simulator_bill", "spent"))
    assert 0 < measured < bill <= spent <= Decimal("2.50")


def test_receipt_is_labelled_and_stands_beside_the_bill(earmark):
    outcome = earmark("demo")
    assert outcome.exit_code == 0 and outcome.stdout.startswith("SIMULATED")
    spent, billed = (re.search(rf"^{label} +\$([\d.]+)", outcome.stdout, re.M)[1] for label in ("Spent", "Billed"))
    assert 0 < Decimal(billed) <= Decimal(spent)
