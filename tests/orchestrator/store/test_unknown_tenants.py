from decimal import Decimal

import pytest

from earmark.agents import Agent, Approve, Wait, tool
from earmark.orchestrator import RunNotPermitted, Runtime, SetupError, review
from earmark.orchestrator.testing import ScriptedModel, use


async def spend(store, model, tenant, **options):
    return await Runtime(store=store).run(Agent(model, max_tokens=10), "Go.", "0.10", tenant=tenant, **options)


async def refusal(store, tenant, **options):
    model = ScriptedModel()
    with pytest.raises(RunNotPermitted) as refused:
        await spend(store, model, tenant, **options)
    assert model.calls == 0
    return refused.value


@pytest.mark.parametrize("limit", [{"budget": "5"}, {"run_cap": "5"}, {"feature_caps": {"chat": "5"}}], ids=str)
async def test_mistyped_tenant_is_refused_with_the_name_that_was_meant(here, limit):
    await here.store.set_tenant("acme", **limit)
    for name in ("amce", "Acme", "ACME", "acme "):
        for _ in range(2):  # a refused run's id gives no way in
            refused = await refusal(here.store, name, run_id="run_1")
            assert refused.reason == "tenant_not_set_up"
            assert "did you mean 'acme'?" in str(refused) and "earmark tenant default" in str(refused)
    assert "did you mean" not in str(await refusal(here.store, "globex"))
    with pytest.raises(SetupError, match="did you mean 'acme'"):
        await here.store.tenant("amce")


async def test_labels_in_a_store_without_limits_and_runs_without_a_tenant_are_let_in(here, cents):
    await here.store.set_tenant("acme", period="day")
    assert (await spend(here.store, cents(), "label")).status == "complete"
    await here.store.set_tenant("acme", budget="0")
    await here.store.set_default_tenant(budget="0")
    assert (await spend(here.store, cents(), None)).status == "complete"


async def test_runs_from_before_there_were_budgets_are_fetched_and_resumed(here, cents):
    @tool(approval=True)
    def refund() -> str:
        return "Refunded."

    model, agent = cents(), Agent(ScriptedModel([use("refund"), "Done."]), tools=[refund])

    def ask(decision):
        return Runtime(store=here.store, approver=lambda _: decision).run(agent, "Go.", "1", tenant="old", run_id="b")

    await spend(here.store, model, "old", run_id="a")
    assert (await ask(Wait())).status == "waiting"
    await here.store.set_tenant("acme", budget="5")

    assert ((await spend(here.store, model, "old", run_id="a")).output, model.calls) == ("Paid.", 1)
    assert (await ask(Approve())).output == "Done."
    assert (await refusal(here.store, "old", run_id="c")).reason == "tenant_not_set_up"


async def test_each_tenant_that_was_never_set_has_the_default_for_itself(here, cents):
    store, model = here.store, cents(10)
    await store.set_tenant("acme", budget="5")
    default = await store.set_default_tenant(budget="0.10", period="day", feature_caps={"chat": "0.01"})
    assert (default.budget, default.period, await store.default_tenant()) == (Decimal("0.10"), "day", default)

    assert (await refusal(store, "one", feature="chat")).reason == "run_cap_exceeded"
    for name in ("one", "two"):
        await spend(store, model, name)
        assert (await refusal(store, name)).reason == "tenant_budget_exceeded"

    listed = [(each.name, each.remaining, each.uses_default) for each in await store.tenants()]
    assert listed == [("acme", 5, False), ("one", 0, True), ("two", 0, True)]
    assert "" not in [each.name for each in (await review.report(store)).budgets]
    await store.set_default_tenant(budget="0.20")
    assert (await spend(store, model, "one")).status == "complete"
    await store.remove_default_tenant()
    assert ((await refusal(store, "two")).reason, await store.default_tenant()) == ("tenant_not_set_up", None)


async def test_default_with_no_limits_lets_every_tenant_in(here, cents):
    await here.store.set_tenant("acme", budget="0")
    await here.store.set_default_tenant(budget=None)
    assert (await spend(here.store, cents(), "anyone")).status == "complete"


async def test_setting_one_limit_of_a_new_tenant_keeps_the_rest_of_the_default(here):
    await here.store.set_default_tenant(budget="1", feature_caps={"chat": "2"})
    tenant = await here.store.set_tenant("acme", run_cap="3")
    assert (tenant.budget, tenant.feature_caps, tenant.run_cap, tenant.uses_default) == (1, {"chat": 2}, 3, False)
