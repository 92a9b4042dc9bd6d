"""One `Store`, as a web server shares it: among threads and event loops, and across a fork."""

import asyncio
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.orchestrator import Runtime, Store
from earmark.orchestrator.alerts import Alerts
from earmark.orchestrator.testing import ScriptedModel, use

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system can't fork.")
with_threads = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def run(store, model, **options):
    return Runtime(store=store).run_sync(Agent(model, max_tokens=10), "Go.", "0.10", tenant="acme", **options)


def cents_used(store):
    tenant = asyncio.run(store.tenant("acme"))
    return tenant.spent * 100, tenant.held * 100, tenant.budget


def forked(work):
    (child := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    return child


def succeeded(child):
    child.join(60)
    return child.exitcode == 0


def test_threads_run_at_once_and_take_turns_at_their_tenants_budget(here, cents):
    store, model = here.store, cents(1, lambda: asyncio.sleep(0.002))
    asyncio.run(store.set_tenant("acme", budget="0.50"))  # room for four runs at first, and one at the end
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: run(store, model), range(40)))
    assert {result.status for result in results} == {"complete"}
    assert (model.calls, cents_used(store)[:2]) == (40, (40, 0))


async def test_sync_tool_runs_on_the_store_that_its_own_run_has_open(here, cents):
    def ask() -> str:
        return run(here.store, cents()).output

    outer = Agent(ScriptedModel(lambda prompt: prompt.text if prompt.step else use("ask")), tools=[ask])
    result = await Runtime(store=here.store).run(outer, "Go.", "1", tenant="acme")
    assert "Paid." in result.output
    assert (await here.store.tenant("acme")).spent == result.spent + Decimal("0.04")


async def test_alerts_hear_of_runs_on_other_threads(here, cents, until):
    told = []
    await here.store.set_tenant("acme", budget="0.10")
    async with Alerts(here.store, callback=told.append, at=[0.5]) as alerts:
        await asyncio.to_thread(run, here.store, cents(6), listeners=[alerts])
        await until(lambda: told)
    assert [alert.kind for alert in told] == ["budget"]


@forks
@with_threads
def test_children_forked_during_the_parents_call_do_their_own_runs_and_leave_it_alone(location, cents):
    store, in_call, may_answer = Store(location), threading.Event(), threading.Event()
    asyncio.run(store.set_tenant("acme", budget="5"))

    async def wait():
        in_call.set()
        await asyncio.to_thread(may_answer.wait)

    def work():
        assert [run(store, cents(1)).status for _ in range(3)] == ["complete"] * 3
        assert cents_used(store)[2] == 5

    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(run, store, cents(4, wait))
        try:
            assert in_call.wait(20) and all(map(succeeded, [forked(work) for _ in range(3)]))
        finally:
            may_answer.set()
    assert (parent.result().status, parent.result().notes) == ("complete", [])
    assert cents_used(store)[:2] == (4 if location == ":memory:" else 13, 0)


@forks
@with_threads
def test_what_a_child_writes_after_its_parent_has_closed_the_store_is_kept(common, cents):
    store, fork = Store(common), multiprocessing.get_context("fork")
    has_opened, parent_closed = fork.Event(), fork.Event()

    async def in_child():
        async with store:
            await store.set_tenant("acme", budget="2")
            has_opened.set()
            assert parent_closed.wait(20)
            await store.set_tenant("acme", budget="3")
            os._exit(0)

    async def in_parent():
        async with store:
            await store.set_tenant("acme", budget="1")
            child = await asyncio.to_thread(forked, lambda: asyncio.run(in_child()))
            assert has_opened.wait(20)
        parent_closed.set()
        return child

    assert succeeded(asyncio.run(in_parent()))
    assert cents_used(store)[2] == 3


@forks
@with_threads
def test_fork_in_the_middle_of_other_threads_commits_is_safe(common, cents):
    store, stop, model = Store(common), threading.Event(), cents(1)
    run(store, model)

    def keep_busy():
        while not stop.is_set():
            assert run(store, model).status == "complete"

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(keep_busy) for _ in range(2)]
        try:
            assert all(succeeded(forked(lambda: run(store, cents(1)))) for _ in range(5))
        finally:
            stop.set()
    assert [each.result() for each in busy] == [None, None]
    assert cents_used(store)[:2] == (model.calls + 5, 0)
