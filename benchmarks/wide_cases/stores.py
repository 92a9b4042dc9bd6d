"""Runs that are kept in SQLite."""

import asyncio

from wide_cases.common import BUDGET, ROOMY, case, finish, looper

from earmark.agents import Context
from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import Fault, ScriptedModel, use


@case(50, "steps")
async def store(size):
    async with Runtime(store="runs.db") as runtime:
        yield lambda: finish(runtime, looper(size, 2_000))


@case(50, "steps")
async def resume(size):
    """The provider is down at the last step, so each run replays all the others."""
    model = ScriptedModel(lambda prompt: use("read", page=prompt.step) if prompt.step < size else Fault(503))
    async with Runtime(store="runs.db", limits=ROOMY) as runtime:

        async def work():
            result = await runtime.run(looper(size, 2_000, model), "Go.", BUDGET, run_id=f"resumed-{size}")
            assert result.agents[0].steps == size

        yield work


@case(20, "tenants")
async def nested_budgets(size):
    """A run for each user, inside a team, inside a company."""
    async with Runtime(store="runs.db") as runtime:
        await runtime.store.set_tenant("company", budget=BUDGET)
        await runtime.store.set_tenant("team", budget=BUDGET, parent="company")
        users = [f"user {n}" for n in range(size)]
        for user in users:
            await runtime.store.set_tenant(user, budget="100", parent="team")
        yield lambda: asyncio.gather(*(finish(runtime, looper(2), "1", tenant=user) for user in users))


@case(50, "steps")
async def job_events(size):
    """A job, and a reader that follows all its events."""
    async with Runtime(store="runs.db", limits=ROOMY) as runtime:

        async def work():
            job = await runtime.submit(looper(size), "Go.", BUDGET)
            assert len([event async for event in job.events()]) > 2 * size
            assert (await job.result()).status == "complete"

        yield work


@case(50, "steps")
async def tool_state(size):
    """Each step adds a source to `context.state`, which is committed with its result."""

    async def read(page: int, context: Context) -> str:
        context.state.setdefault("sources", []).append(f"https://example.com/reports/heat-pumps/{page}")
        return f"Page {page}, line of text."

    async def work():
        assert len((await finish(runtime, looper(size).replace(tools=[read]))).state["sources"]) == size

    async with Runtime(store="runs.db") as runtime:
        yield work
