from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from earmark.orchestrator import RunNotPermitted, SetupError


def day(number):
    return datetime(2031, 3, number, 12, tzinfo=UTC)


async def left(store, name="ann"):
    tenant = await store.tenant(name)
    return 100 * tenant.remaining, [100 * credit.left for credit in tenant.credits]


@pytest.fixture
async def store(here):
    here.set_clock(day(1))
    await here.store.set_tenant("ann", budget="0.10", period="day")
    return here.store


async def test_credit_is_spent_once_after_each_periods_budget_until_it_expires(here, store, spend):
    await store.add_credit("ann", "0.30", expires=day(4))
    await spend("ann", 8)
    assert await left(store) == (32, [30])
    await spend("ann", 22)
    assert await left(store) == (10, [10])
    here.set_clock(day(2))
    assert await left(store) == (20, [10])
    with pytest.raises(RunNotPermitted, match=r"of \$0.2000 today"):
        await spend("ann", 21)
    here.set_clock(day(5))
    assert await left(store) == (10, [])


async def test_credit_that_expires_first_is_spent_first_and_by_default_it_ends_with_the_period(store, spend):
    await store.add_credit("ann", "0.20", expires=timedelta(days=9))
    today = await store.add_credit("ann", "0.20", label="launch")
    assert (today.expires, today.label) == (datetime(2031, 3, 2, tzinfo=UTC), "launch")
    await spend("ann", 35)
    assert await left(store) == (15, [0, 15])


async def test_revoked_credit_still_covers_what_it_paid_for(store, spend):
    credit = await store.add_credit("ann", "0.30")
    await spend("ann", 15)
    await store.revoke_credit("ann", credit.id)
    await store.add_credit("ann", "0.07")
    assert await left(store) == (7, [7])


async def test_parents_credit_serves_those_inside_and_a_childs_does_not_lift_its_parent(store, spend):
    await store.set_tenant("team", budget="0.15")
    await store.set_tenant("ann", parent="team")
    await store.add_credit("ann", "1")
    with pytest.raises(RunNotPermitted, match="team, which ann is inside"):
        await spend("ann", 20)
    await store.add_credit("team", "0.10")
    await spend("ann", 20)
    assert (await left(store, "team"), await left(store)) == ((5, [5]), (5, [90]))


async def test_credit_is_given_once_when_its_commit_is_repeated(here, store):
    async with store:
        await store._backend.serve("runtime")
        here.lose_answers = True
        await store.add_credit("ann", "1")
    assert (await store.tenant("ann")).credit == Decimal(1)


async def test_bad_credit_is_refused_with_the_fix(store):
    await store.set_tenant("free")
    for tenant, amount, expires, message in [
        ("anne", "1", None, "did you mean 'ann'"),
        ("free", "1", None, "has no budget to add to"),
        ("ann", "0", None, r"more than \$0"),
        ("ann", "1", timedelta(days=-1), "it is now 2031-03-01"),
        ("ann", "1", "tomorrow", "a datetime or a timedelta"),
    ]:
        with pytest.raises(SetupError, match=message):
            await store.add_credit(tenant, amount, expires=expires)
    with pytest.raises(SetupError, match="has no credit"):
        await store.revoke_credit("ann", "credit_1")
