"""A store that fails in the middle of a run never keeps the answer from coming back, or loses what was paid for."""

import asyncio
import secrets
import sqlite3
from contextlib import closing, contextmanager

import pytest

from earmark.agents import Agent, Planner, Synthesizer, Worker
from earmark.orchestrator import RunNotPermitted, Runtime, Store, StoreError, Workflow
from earmark.orchestrator._store.schema import is_url
from earmark.orchestrator.testing import ScriptedModel

RUN = {"tenant": "acme", "run_id": "run_1"}


def execute(location, script):
    if is_url(location):
        import psycopg

        with psycopg.connect(location, autocommit=True) as connection:
            connection.execute(f"SET search_path = earmark; {script}")
    else:
        with closing(sqlite3.connect(location, timeout=20)) as connection:
            connection.executescript(script)


def refuse_inserts(location, table):
    if is_url(location):
        body = "BEGIN RAISE 'No.'; END"
        execute(location, f"CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
        execute(location, f"CREATE TRIGGER fail BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION fail()")
    else:
        execute(location, f"CREATE TRIGGER fail BEFORE INSERT ON {table} BEGIN SELECT RAISE(ABORT, 'No.'); END")


@contextmanager
def postgres_role(url):
    role = f"earmark_test_{secrets.token_hex(6)}"
    execute(url, f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA earmark TO {role}")

    def allow(is_allowed):
        tables = "ALL TABLES IN SCHEMA earmark"
        revoke = f"REVOKE INSERT, UPDATE, DELETE ON {tables} FROM {role}"
        execute(url, f"GRANT ALL ON {tables} TO {role}" if is_allowed else revoke)

    allow(True)
    try:
        yield f"{url}?options=-crole%3D{role}", allow
    finally:
        execute(url, f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.fixture
async def revocable(shared_location, monkeypatch):
    """Where a store is, and a function that takes away or gives back the right to write there."""
    await Store(shared_location).set_tenant("acme", budget="5")
    if is_url(shared_location):
        with postgres_role(shared_location) as found:
            yield found
        return
    allowed = [True]

    class Connection(sqlite3.Connection):
        """A file's mode means nothing to root, or to a connection that is already open."""

        def execute(self, sql, values=()):
            if sql.startswith("BEGIN"):
                super().execute(f"PRAGMA query_only = {int(not allowed[-1])}")
            return super().execute(sql, values)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *given, **options: connect(*given, factory=Connection, **options))
    yield shared_location, allowed.append


async def settled(location):
    """The tenant's spend, once its run has been released."""
    async with asyncio.timeout(20):
        while (tenant := await Store(location).tenant("acme")).held:
            await asyncio.sleep(0.05)
    return tenant.spent


def one_agent(before):
    return Agent(ScriptedModel(lambda prompt: before() or "The answer."))


def twelve_tasks(before):
    def script(prompt):
        return {"tasks": [f"Task {number}" for number in range(12)]} if prompt.schema else before() or "The answer."

    model = ScriptedModel(script)
    return Workflow(Planner(model), Worker(model), Synthesizer(model))


def findings(result):
    return " ".join(agent.text for agent in result.agents)


@pytest.mark.parametrize("work", [one_agent, twelve_tasks])
async def test_answer_comes_back_with_a_note_when_writing_is_forbidden_and_is_recorded_later(revocable, work):
    location, allow = revocable
    async with asyncio.timeout(60):
        result = await Runtime(store=Store(location, timeout_s=3600)).run(work(lambda: allow(False)), "Go.", "4", **RUN)
    assert "The answer." in findings(result) and "not fully recorded" in result.notes[-1]
    allow(True)
    assert await settled(location) == result.spent == result.measured


async def test_store_that_forbids_writing_from_the_start_is_refused_with_nothing_spent(revocable):
    (location, allow), agent = revocable, Agent(ScriptedModel())
    allow(False)
    with pytest.raises(StoreError, match=r"readonly|permission denied"):
        await Runtime(store=location).run(agent, "Go.", "1", **RUN)
    assert agent.model.calls == 0


async def test_reply_that_the_store_rejects_is_returned_and_charged_and_its_run_can_be_repeated(shared_location):
    store = Store(shared_location)
    await store.set_tenant("acme", budget="5")
    refuse_inserts(shared_location, "journal")
    for _ in range(2):
        result = await Runtime(store=store).run(one_agent(lambda: None), "Go.", "1", **RUN)
        assert result.output == "The answer." and "is not recorded" in result.notes[-1]
        assert await settled(shared_location) == result.spent == result.measured


async def test_hold_that_the_store_rejects_is_never_sent(shared_location):
    await Store(shared_location).set_tenant("acme", budget="5")
    refuse_inserts(shared_location, "holds")
    result = await Runtime(store=shared_location).run(agent := Agent(ScriptedModel()), "Go.", "1", **RUN)
    assert (result.agents[0].stop_reason, agent.model.calls) == ("store_unavailable", 0)


@pytest.mark.parametrize("work", [one_agent, twelve_tasks])
@pytest.mark.parametrize(("timeout_s", "deadline_s"), [(3600, 1.5), (2, None)])
async def test_one_outage_is_waited_for_once_and_what_was_paid_for_lands_after_it(
    common, process, work, timeout_s, deadline_s
):
    here = process(common, timeout_s=timeout_s)
    await here.store.set_tenant("acme", budget="5")
    cutting = work(lambda: setattr(here, "is_cut", True))
    # Waits that added up would take the workflow more than 10 seconds.
    async with asyncio.timeout(8), Runtime(store=here.store) as runtime:
        result = await runtime.run(cutting, "Go.", "4", deadline_s=deadline_s, **RUN)
    assert "The answer." in findings(result) and "not fully recorded" in result.notes[-1]
    here.is_cut = False
    assert await settled(common) == result.spent == result.measured


async def test_deadline_ends_the_wait_for_a_store_that_is_away_from_the_start(common, process):
    here = process(common, timeout_s=3600)
    here.is_cut = True
    with pytest.raises(RunNotPermitted) as refused:
        async with asyncio.timeout(8):
            await Runtime(store=here.store).run(Agent(ScriptedModel()), "Go.", "1", deadline_s=0.1)
    assert refused.value.reason == "store_unavailable"


async def test_deadline_ends_the_wait_behind_the_tenants_other_runs(common):
    runtime = Runtime(store=Store(common, wait_s=3600))
    await runtime.store.set_tenant("acme", budget="1")
    async with runtime.envelope("1", tenant="acme"), asyncio.timeout(20):
        with pytest.raises(RunNotPermitted, match="held by other work"):
            await runtime.run(Agent(ScriptedModel()), "Go.", "1", tenant="acme", deadline_s=0.1)


async def test_store_that_is_opened_again_during_an_outage_lands_its_earlier_writes_first(common, process):
    here = process(common, timeout_s=0.5)
    runtime, agent = Runtime(store=here.store), one_agent(lambda: setattr(here, "is_cut", True))
    first = await runtime.run(agent, "Go.", "1", **RUN)
    with pytest.raises(RunNotPermitted, match="The line is cut"):
        await runtime.run(agent, "Go.", "1", **RUN)
    here.is_cut, here.store._backend.timeout_s = False, 30
    again = await runtime.run(agent, "Go.", "1", **RUN)
    assert (again.output, again.spent, again.notes, agent.model.calls) == ("The answer.", first.spent, [], 1)
