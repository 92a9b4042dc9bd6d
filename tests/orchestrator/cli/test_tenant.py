from decimal import Decimal

import pytest

from earmark.orchestrator.testing import Fault

RUN = ("run", "Compare", "--budget", "2.50", "--model", "anthropic:claude-sonnet-4-6", "--tenant", "acme", "--json")
SET = ("tenant", "set", "acme")


def team(prompt):
    return {"tasks": ["Costs", "Comfort"]} if prompt.schema else "An answer."


@pytest.fixture
def stored(earmark, shared_location):
    return lambda *arguments: earmark(*arguments, "--store", shared_location)


def test_tenant_is_set_listed_and_shown_with_its_spend(stored, provider):
    simulator = provider(team)
    created = stored(*SET, "--budget", "50", "--period", "month", "--run-cap", "2.50", "--feature-cap", "chat=0.10")
    assert "Budget $50.0000 a month" in " ".join(created.stdout.split())
    stored(*RUN)

    shown = stored("tenant", "show", "acme", "--json").json
    assert stored("tenant", "list", "--json").json == [shown]
    figures = [Decimal(shown[name]) for name in ("spent", "held", "remaining", "run_cap")]
    assert figures == [simulator.bill, 0, 50 - simulator.bill, Decimal("2.50")]
    assert stored("tenant", "list").stdout.splitlines()[1].split()[:3] == ["acme", "month", "$50.0000"]
    assert "Run cap for chat" in stored("tenant", "show", "acme").stdout


def test_none_removes_a_limit_and_the_rest_stays(earmark):
    earmark(*SET, "--budget", "50", "--period", "DAY", "--run-cap", "1", "--feature-cap", "a=b=1")
    tenant = earmark(*SET, "--run-cap", "None", "--feature-cap", "a=b=none", "--json").json
    assert (tenant["budget"], tenant["period"], tenant["run_cap"], tenant["feature_caps"]) == ("50", "day", None, {})


@pytest.mark.parametrize(
    ("limit", "remedy"), [("--budget", "raise the tenant's budget"), ("--run-cap", "raise its run cap")]
)
def test_run_above_a_tenants_limit_is_refused_unsent(earmark, provider, limit, remedy):
    simulator = provider(team)
    earmark(*SET, limit, "2")
    outcome = earmark(*RUN)
    assert (outcome.exit_code, remedy in outcome.stderr, simulator.exchanges) == (2, True, [])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((*SET, "--budget", "lots"), "budget"),
        ((*SET, "--budget", "2000000"), "$1,000,000"),
        ((*SET, "--feature-cap", "chat"), "report=2.50"),
        (("tenant", "set", " "), "name"),
        (("tenant", "show", "nobody"), "no tenant 'nobody'"),
        (("tenant", "list", "--store", "typo.db"), "no store at"),
        (("prune", "--store", "typo.db"), "no store at"),
        (("prune", "--older-than", "3m"), "minutes or months"),
    ],
)
def test_bad_input_is_one_sentence(earmark, tmp_path, arguments, said):
    earmark(*SET)
    outcome = earmark(*arguments)
    assert (outcome.exit_code, outcome.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert said in outcome.stderr


def test_same_run_id_resumes_and_then_costs_nothing(stored, provider):
    outage = [Fault(401)]
    simulator = provider(lambda prompt: outage.pop() if outage and prompt.task.startswith("Task:") else team(prompt))
    first, second, third = (stored(*RUN, "--run-id", "run_1").json for _ in range(3))
    assert [run["status"] for run in (first, second, third)] == ["findings_only", "complete", "complete"]
    assert (len(simulator.exchanges), Decimal(third["spent"]), third["output"]) == (5, simulator.bill, "An answer.")
    changed = stored("run", "Another task", *RUN[2:], "--run-id", "run_1")
    assert (changed.exit_code, "another task" in changed.stderr) == (2, True)


def test_prune_drops_old_transcripts_and_keeps_the_spend(stored, provider):
    simulator = provider(team)
    stored(*RUN, "--run-id", "run_1")
    assert "from 0 runs" in stored("prune").stdout
    assert "from 1 run." in stored("prune", "--older-than", "0s").stdout
    assert Decimal(stored("tenant", "show", "acme", "--json").json["spent"]) == simulator.bill
    assert "were pruned" in stored(*RUN, "--run-id", "run_1").stderr
