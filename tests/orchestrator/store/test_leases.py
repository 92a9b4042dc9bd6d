import asyncio
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.orchestrator import RunNotPermitted, Runtime
from earmark.orchestrator._budget.money import to_pico

CENT = to_pico("0.01")
CALLS = "SELECT charge, basis, error FROM calls WHERE charge > 0 ORDER BY at"
RUN = {"tenant": "acme", "run_id": "run_1"}


@pytest.fixture
async def pair(common, process):
    owner, other = process(common), process(common)
    await other.store.set_tenant("acme", budget="1")
    return owner, other


@asynccontextmanager
async def stalled(owner, cents, until):
    """A run whose call, which holds $0.10 and costs $0.04, is in flight until the block ends. Its process is silent."""
    answer = asyncio.Event()
    model = cents(4, answer.wait)
    async with Runtime(store=owner.store).envelope("1", **RUN) as run:
        call = asyncio.create_task(run.call(model, "Go.", max_tokens=10))
        await until(lambda: model.calls)
        owner.is_cut = True
        try:
            yield
        finally:
            answer.set()
            owner.is_cut = False
        assert (await call).text == "Paid."
        with pytest.raises(RunNotPermitted) as refused:
            await run.call(model, "Again.", max_tokens=10)
    assert (refused.value.reason, model.calls) == ("lease_lost", 1)


async def figures(process):
    tenant = await process.store.tenant("acme")
    return tenant.spent * 100, tenant.held * 100


async def test_dead_process_is_charged_its_hold_and_the_rest_returns(here, cents):
    await here.store.set_tenant("acme", budget="1")
    assert await here.crash(Runtime(store=here.store).run(Agent(cents(4, here.die), max_tokens=10), "Go.", "1", **RUN))
    here.store._backend.wait_s = 0
    async with Runtime(store=here.store).envelope("0.90", tenant="acme"):
        assert await here.sql(CALLS) == [(10 * CENT, "assumed", "lease_expired")]
    assert await here.sql("SELECT status, assumed FROM runs WHERE run = 'run_1'") == [("interrupted", 10 * CENT)]


async def test_any_live_process_clears_up_after_a_run_with_no_tenant(here, cents):
    await here.crash(Runtime(store=here.store).run(Agent(cents(4, here.die), max_tokens=10), "Go.", "1"))
    async with Runtime(store=here.store).envelope("1", tenant="unrelated"):
        assert await here.sql(CALLS) == [(10 * CENT, "assumed", "lease_expired")]
        assert await here.sql("SELECT id FROM leases") == [(here.store._backend.lease.id,)]


async def test_late_settlement_corrects_the_charge_once(pair, cents, until):
    owner, other = pair
    async with stalled(owner, cents, until):
        other.skipped_s = 10
        assert await figures(other) == (0, 100)
        other.skipped_s = 100
        assert await figures(other) == (10, 0)
        owner.lose_answers = True
    assert await figures(other) == (4, 0)
    assert await other.sql(CALLS) == [(4 * CENT, "measured", None)]
    assert await other.sql("SELECT spent, assumed FROM runs") == [(4 * CENT, 0)]


async def test_reply_that_came_after_the_lease_is_replayed(pair, cents, until):
    owner, other = pair
    async with stalled(owner, cents, until):
        other.skipped_s = 100
        await figures(other)
    model = cents()
    async with Runtime(store=other.store).envelope("1", **RUN) as run:
        assert (await run.call(model, "Go.", max_tokens=10)).text == "Paid."
    assert (model.calls, run.spent) == (0, Decimal("0.04"))


async def test_former_owner_cannot_hold_or_disturb_the_new_one(pair, cents, until):
    owner, other = pair
    resumed = Runtime(store=other.store).envelope("1", **RUN)
    async with stalled(owner, cents, until):
        other.skipped_s = 100
        run = await resumed.__aenter__()
        assert (run.spent, run.assumed) == (Decimal("0.10"), Decimal("0.10"))
    try:
        assert await other.sql("SELECT count(*) FROM journal") == [(0,)]
        await run.call(cents(5), "Go.", max_tokens=10)
        assert await figures(other) == (9, 91)
    finally:
        await resumed.__aexit__(None, None, None)


async def test_slow_call_of_a_live_process_keeps_its_lease(common, process, cents):
    owner, other = process(common, lease_s=20), process(common)

    async def take_many_leases():
        for _ in range(8):
            owner.skipped_s = other.skipped_s = owner.skipped_s + 10
            await owner.flush()
            assert await figures(other) == (0, 100)

    await other.store.set_tenant("acme", budget="1")
    result = await Runtime(store=owner.store).run(Agent(cents(4, take_many_leases), max_tokens=10), "Go.", "1", **RUN)
    assert (result.status, await other.sql(CALLS)) == ("complete", [(4 * CENT, "measured", None)])


async def test_lease_is_renewed_while_nothing_else_is_written(common, process):
    owner = process(common, lease_s=0.2)
    reader, seen = process(common).store, set()
    async with Runtime(store=owner.store).envelope("1"), asyncio.timeout(20):
        while len(seen) < 3:
            seen |= set(await reader._backend.read(lambda db, _: db.run("SELECT id, expires FROM leases")))
            await asyncio.sleep(0.01)
    assert len({lease for lease, _ in seen}) == 1 and len({expires for _, expires in seen}) == 3


async def test_second_owner_is_refused_and_the_first_goes_on(here, cents):
    async with Runtime(store=here.store) as runtime, runtime.envelope("1", **RUN) as run:
        with pytest.raises(RunNotPermitted, match="run_1 is under way elsewhere") as refused:
            async with runtime.envelope("1", **RUN):
                pass
        assert refused.value.reason == "run_in_use"
        await run.call(cents(), "Go.", max_tokens=10)


async def test_one_of_many_that_start_a_run_together_owns_it(pair, common, process):
    outcomes, all_tried = [], asyncio.Barrier(6)

    async def start():
        try:
            async with Runtime(store=common).envelope("0.10", **RUN):
                outcomes.append("owner")
                await all_tried.wait()
        except RunNotPermitted as refused:
            outcomes.append(refused.reason)
            await all_tried.wait()

    await asyncio.gather(*(start() for _ in range(6)))
    assert sorted(outcomes) == ["owner", *["run_in_use"] * 5]


async def test_process_on_another_host_is_judged_by_its_lease_alone(pair):
    owner, other = pair
    async with Runtime(store=owner.store).envelope("1", **RUN):
        await other.sql("UPDATE leases SET host = 'elsewhere', born = 0")
        assert await figures(other) == (0, 100)


async def test_run_admitted_just_after_its_lease_was_swept_away_is_still_cleared_up(here, cents):
    async def work():
        async with Runtime(store=here.store) as runtime:
            async with runtime.envelope("1"):
                await here.sql("DELETE FROM leases")
            await runtime.run(Agent(cents(4, here.die), max_tokens=10), "Go.", "1", **RUN)

    await here.store.set_tenant("acme", budget="1")
    await here.crash(work())
    assert await figures(here) == (10, 0)
