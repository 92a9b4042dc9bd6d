"""Checked by test_types.py, and never run. Each mistake is marked with the error that it must get."""

from typing import Literal, assert_type

from pydantic import BaseModel

from earmark.agents import Agent, Context, Planner, Reply, Synthesizer, Worker
from earmark.orchestrator import Branch, Runtime, Workflow


class Quote(BaseModel):
    usd: int


class Question(BaseModel):
    text: str


class Seller(Agent[Quote | Question]):
    output_type = Quote | Question

    async def system_prompt(self, context: Context) -> str:
        return "Sell."


class Polite(Agent):
    def system_prompt(self, context: Context[list[str]]) -> str:
        return super().system_prompt(context) + " Be kind."


class Muddled(Agent[Quote]):
    output_type = Question  # error: assignment


async def runs(runtime: Runtime) -> None:
    result = await runtime.run(Agent("m", output_type=Quote | Question), "Go.", "1")
    assert_type(result.output, Quote | Question | None)
    assert_type((await runtime.run(result.last_agent, "Go.", "1")).output, Quote | Question | None)
    assert_type((await runtime.run(Agent("m"), "Go.", "1")).output, str | None)
    assert_type(
        runtime.run_sync(Agent("m", output_type=Literal["a", "b"]), "Go.", "1").output, Literal["a", "b"] | None
    )
    assert_type((await runtime.run(Agent("m", output_type=list[int]), "Go.", "1")).output, list[int] | None)
    if result.output:
        print(result.output.usd)  # error: union-attr


async def branches(branch: Branch, context: Context, kind: type[Quote]) -> None:
    assert_type((await branch.call("m", "Go.", output_type=Quote)).output, Quote)
    assert_type((await branch.call("m", "Go.", output_type=kind)).output, Quote)
    assert_type((await branch.call("m", "Go.", output_type=Quote | Question)).output, Quote | Question)
    print((await branch.call("m", "Go.", output_type=Question)).output.usd)  # error: attr-defined
    reply: Reply = await branch.call("m", "Go.", output_type=Quote)
    print(reply.output.usd)
    team = Workflow(Planner("m"), Worker("m"), Synthesizer("m", output_type=Quote))
    assert_type((await branch.run(team, "Go.")).output, Quote | None)
    assert_type((await context.spawn(team, "Go.")).output, Quote | None)
    await branch.run(print, "Go.")  # error: arg-type
