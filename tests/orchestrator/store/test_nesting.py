import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.orchestrator import Envelope, RunNotPermitted, Runtime, SetupError, Store
from earmark.orchestrator.alerts import Alerts
from earmark.orchestrator.review import report


async def team(store, **people):
    await store.set_tenant("team", budget="1", period="month")
    for name, budget in people.items():
        await store.set_tenant(name, budget=budget, period="day", parent="team")


async def figures(store, name):
    return {tenant.name: 100 * getattr(tenant, name) for tenant in await store.tenants()}


async def queued(here, count):
    while len(await here.sql("SELECT 1 FROM runs WHERE status = 'queued'")) < count:
        await asyncio.sleep(0.001)


async def test_a_persons_day_sits_inside_a_teams_month(here, spend):
    here.set_clock(datetime(2031, 3, 30, 12, tzinfo=UTC))
    await team(here.store, ann="0.50", bob="0.50")
    await spend("ann", 40)
    with pytest.raises(RunNotPermitted, match=r"and ann has \$0.4000 spent, of \$0.5000 today"):
        await spend("ann", 20)
    here.set_clock(datetime(2031, 3, 31, 12, tzinfo=UTC))
    await spend("ann", 45)
    with pytest.raises(RunNotPermitted, match=r"team, which bob is inside, has \$0.8500 spent, of \$1.0000 this month"):
        await spend("bob", 20)
    bob = await here.store.tenant("bob")
    assert (bob.spent, bob.remaining, bob.limited_by) == (0, Decimal("0.15"), "team")
    here.set_clock(datetime(2031, 4, 1, 12, tzinfo=UTC))
    await spend("bob", 20)
    assert await figures(here.store, "spent") == {"ann": 0, "bob": 20, "team": 20}


async def test_open_run_is_held_against_every_parent_until_it_ends(here, cents):
    await here.store.set_tenant("firm", budget="5")
    await team(here.store, ann=None)
    await here.store.set_tenant("team", parent="firm")
    async with Runtime(store=here.store).envelope("0.60", tenant="ann") as run:
        await run.call(cents(10), "Go.", max_tokens=10)
        assert await figures(here.store, "held") == {"ann": 50, "team": 50, "firm": 50}
        async with Runtime(store=here.store).envelope(Envelope("0.70", up_to=True), tenant="firm") as other:
            assert (other.remaining, (await here.store.tenant("firm")).held) == (Decimal("0.70"), Decimal("1.20"))
    async with Runtime(store=here.store).envelope(Envelope("3", up_to=True), tenant="ann") as run:
        assert run.remaining == Decimal("0.90")
    assert await figures(here.store, "held") == {"ann": 0, "team": 0, "firm": 0}


async def test_parents_run_cap_applies(here, spend):
    await team(here.store, ann="1")
    await here.store.set_tenant("team", run_cap="0.10")
    with pytest.raises(RunNotPermitted, match=r"a run of team may have \$0.1000"):
        await spend("ann", 20)


async def test_siblings_queue_for_their_parent_and_not_for_each_others_budgets(here, spend):
    await team(here.store, ann="0.30", bob="1", cat="1")
    async with Runtime(store=here.store) as runtime:
        async with runtime.envelope("0.30", tenant="ann"):
            behind_herself = asyncio.create_task(spend("ann", 1))
            await queued(here, 1)
            await spend("bob", 1)
            large = asyncio.create_task(spend("bob", 90))
            await queued(here, 2)
            small = asyncio.create_task(spend("cat", 1))
            await queued(here, 3)
        await asyncio.gather(behind_herself, large, small)
    assert (await here.store.tenant("team")).spent == Decimal("0.93")


async def test_moved_tenant_takes_its_holds_and_leaves_its_spend(here, cents):
    await team(here.store, ann=None)
    await here.store.set_tenant("other", budget="1")
    async with Runtime(store=here.store).envelope("0.50", tenant="ann") as run:
        await run.call(cents(10), "Before.", max_tokens=10)
        await here.store.set_tenant("ann", parent="other")
        assert await figures(here.store, "held") == {"ann": 40, "team": 0, "other": 40}
        await run.call(cents(5), "After.", max_tokens=5)
    assert await figures(here.store, "spent") == {"ann": 15, "team": 10, "other": 5}
    assert await figures(here.store, "held") == {"ann": 0, "team": 0, "other": 0}


async def test_tenants_that_were_never_set_follow_the_defaults_parent(here, spend):
    await team(here.store)
    await here.store.set_default_tenant(budget="0.60")
    async with Runtime(store=here.store).envelope("0.20", tenant="early"):
        await here.store.set_default_tenant(parent="team")
        assert (await here.store.tenant("team")).held == Decimal("0.20")
    await spend("ann", 60)
    with pytest.raises(RunNotPermitted, match="team, which bob is inside"):
        await spend("bob", 60)
    assert [(each.name, each.uses_default) for each in (await report(here.store)).budgets] == [
        ("ann", True),
        ("team", False),
        ("bob", True),  # for its refusal
    ]
    assert [each.name for each in (await report(here.store, tenant="ann")).budgets] == ["ann", "team"]
    async with Runtime(store=here.store).envelope("0.20", tenant="late"):
        await here.store.remove_default_tenant()
    assert (await here.store.tenant("team")).held == 0


@pytest.mark.parametrize(
    ("name", "parent", "message"),
    [
        ("a1", "a1", "a1 can't be inside itself"),
        ("a1", "a3", "a1 can't be inside a3, which is inside a1"),
        ("a1", "b3", "Budgets nest up to 5 deep"),
        ("new", "aa1", "no tenant 'aa1' in this store to be the parent; did you mean 'a1'"),
        ("new", "", "A parent's name must be text"),
    ],
)
async def test_bad_parent_is_refused_and_nothing_changes(here, name, parent, message):
    for tree in "ab":
        for level in (1, 2, 3):
            await here.store.set_tenant(f"{tree}{level}", parent=f"{tree}{level - 1}" if level > 1 else None)
    before = await here.store.tenants()
    with pytest.raises(SetupError, match=message):
        await here.store.set_tenant(name, budget="1", parent=parent)
    assert await here.store.tenants() == before
    assert (await here.store.set_tenant("a1", parent="b2")).parent == "b2"


async def test_two_processes_cannot_make_a_cycle_between_them(common):
    async with Store(common) as one, Store(common) as other:
        for name in "ab":
            await one.set_tenant(name)
        both = one.set_tenant("a", parent="b"), other.set_tenant("b", parent="a")
        outcomes = await asyncio.gather(*both, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["SetupError", "Tenant"]


async def test_processes_keep_to_every_budget_while_tenants_are_moved(common, cents):
    model, people = cents(3), ["ann", "bob", "cat", "dan"]

    async def spend_it_all(store, name):
        async with Runtime(store=store) as runtime:
            with pytest.raises(RunNotPermitted):
                while True:
                    await runtime.run(Agent(model, max_tokens=3), "Go.", "0.03", tenant=name)

    async with Store(common) as admin:
        await admin.set_tenant("firm", budget="1.50")
        for name in ("red", "blue"):
            await admin.set_tenant(name, budget="10", parent="firm")
        for name in people:
            await admin.set_tenant(name, parent="red")
        spending = asyncio.gather(*(spend_it_all(Store(common), name) for name in people))
        for turn in range(20):
            await admin.set_tenant(people[turn % 4], parent=("red", "blue")[turn % 3 % 2])
        await spending
        spent, held = await figures(admin, "spent"), await figures(admin, "held")
    assert spent["firm"] == spent["red"] + spent["blue"] == 3 * model.calls == 150
    assert not any(held.values())


async def test_dead_process_gives_its_parent_back_all_but_its_call_in_flight(here, cents):
    await team(here.store, ann=None)
    agent = Agent(cents(before=here.die), max_tokens=10)
    await here.crash(Runtime(store=here.store).run(agent, "Go.", "0.90", tenant="ann"))
    async with Runtime(store=here.store).envelope("0.90", tenant="team"):
        assert await figures(here.store, "spent") == {"ann": 10, "team": 10}


async def test_alerts_name_the_parent_once_whoever_inside_it_spends(here, spend):
    await team(here.store, ann="2", bob="2")
    told = []
    async with Alerts(here.store, callback=told.append, at=[0.8]) as alerts:
        for name in ("ann", "bob"):
            await spend(name, 45, listeners=[alerts])
        for name in ("ann", "bob"):
            with pytest.raises(RunNotPermitted):
                await spend(name, 45, listeners=[alerts])
    budget, refusal = sorted(told, key=lambda alert: alert.kind)
    assert budget.text == "team has reached 80% of its budget: $0.9000 spent of $1.0000 this month."
    assert refusal.budget_of == "team" and "It is inside team, which has $0.9000 spent" in refusal.text
