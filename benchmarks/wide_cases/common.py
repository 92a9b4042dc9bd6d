"""What the cases share."""

from contextlib import asynccontextmanager

from earmark.agents import Agent, Planner, Synthesizer, Worker, tool
from earmark.guards import Limits
from earmark.orchestrator import Price, Runtime, Workflow
from earmark.orchestrator.testing import ScriptedModel, Simulator, use

MODEL = "anthropic:simulated"
PRICES = {MODEL: Price("3", "15")}
ROOMY = Limits(max_steps=10**6, max_depth=1000, max_attempts=1)
BUDGET, MB = "100000", 2**20
CASES = {}


def case(usual, unit):
    """A case sets its work up, yields it as a function, and cleans up. Only the function is timed."""

    def register(function):
        CASES[function.__name__] = asynccontextmanager(function), usual, unit

    return register


async def finish(runtime, work, envelope=BUDGET, **options):
    result = await runtime.run(work, "Go.", envelope, limits=ROOMY, **options)
    assert result.status == "complete", result.notes
    return result


def looper(steps, result_chars=20, model=None):
    @tool(max_chars=10**9)
    async def read(page: int) -> str:
        return (f"Page {page}, line of text.\n" * (result_chars // 20))[:result_chars]

    return Agent(
        model or ScriptedModel(lambda p: use("read", page=p.step) if p.step < steps else "Done."), tools=[read]
    )


def crew(tasks):
    model = ScriptedModel(lambda p: {"tasks": [f"Task {n}" for n in range(tasks)]} if p.schema else "Found it. " * 50)
    return Workflow(Planner(model, max_tokens=10**6), Worker(model), Synthesizer(model))


@asynccontextmanager
async def over_http(script):
    async with Simulator(script) as sim, Runtime(clients=sim.clients, prices=PRICES) as runtime:
        yield sim, runtime
