"""Checked by test_types.py, and never run. Each mistake is marked with the error that it must get."""

from typing import assert_type

from earmark.agents import Agent, Context, Planner, Synthesizer, Worker
from earmark.orchestrator import Runtime, Workflow


class Shop: ...


class Outlet(Shop): ...


class Clerk(Worker[int, Shop]):
    output_type = int

    def system_prompt(self, context: Context[str]) -> str:  # error: override
        return context.deps


async def agents(runtime: Runtime) -> None:
    clerk = Agent("m", deps_type=Shop)
    assert_type((await runtime.run(clerk, "Go.", "1", deps=Outlet(), tenant="a")).output, str | None)
    await runtime.run(clerk, "Go.", "1")  # error: arg-type
    await runtime.run(clerk, "Go.", "1", deps=3)  # error: misc
    runtime.run_sync(Clerk("m"), "Go.", "1")  # error: arg-type
    runtime.stream(clerk, "Go.", "1", deps="shop")  # error: misc
    await runtime.submit(clerk, "Go.", "1")  # error: arg-type
    await runtime.resume(clerk, "run_1")  # error: arg-type
    await runtime.pick_up(clerk, deps=None)  # error: misc


async def workflows(runtime: Runtime) -> None:
    team = Workflow(Planner("m"), Clerk("m"), Synthesizer("m", output_type=int))
    assert_type((await runtime.run(team, "Go.", "1", deps=Shop())).output, int | None)
    await runtime.run(team, "Go.", "1")  # error: arg-type
    await runtime.run(team, "Go.", "1", deps=3)  # error: misc


async def without_a_type(runtime: Runtime, kind: type[int] | None) -> None:
    assert_type((await runtime.run(Agent("m"), "Go.", "1", deps=Shop())).output, str | None)
    assert_type((await runtime.run(Agent("m", output_type=kind), "Go.", "1", deps=None)).output, int | None)
    await runtime.run(Agent("m"), "Go.", "1", dep=Shop())  # error: call-overload
