"""CPU time of each feature at its usual size and at ten times that. Growth near 10 is linear.

    python benchmarks/wide.py [NAME ...] [--json]

Models are simulated. Cases that go over HTTP include the simulator's own work, since it shares the process.
"""

import argparse
import asyncio
import json
import os
import resource
import secrets
import sys
import tempfile
import time
from contextlib import asynccontextmanager, chdir
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

from pydantic import BaseModel

from earmark.agents import Agent, Attachment, Planner, Reply, Synthesizer, User, Worker, tool
from earmark.guards import Limits
from earmark.orchestrator import Envelope, Price, Runtime, Workflow
from earmark.orchestrator.gateway import Gateway, create_key
from earmark.orchestrator.testing import Fault, Say, ScriptedModel, Simulator, use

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


@case(100, "steps")
async def tool_loop(size):
    yield lambda: finish(Runtime(), looper(size))


@case(100, "steps")
async def custom_guard(size):
    yield lambda: finish(Runtime(guards=[lambda call: None]), looper(size, 2_000))


@case(100, "steps")
async def listener(size):
    yield lambda: finish(Runtime(listeners=[lambda event: None]), looper(size))


@case(500, "tasks")
async def workflow(size):
    yield lambda: finish(Runtime(), crew(size), Envelope(BUDGET, workers=size))


@case(8_000, "characters")
async def streaming(size):
    async with over_http("word " * (size // 5)) as (_, runtime):

        async def work():
            async with runtime.envelope(BUDGET) as run, run.stream(MODEL, "Go.", max_tokens=size) as stream:
                assert len("".join([text async for text in stream])) == size

        yield work


@case(8_000, "characters")
async def event_stream(size):
    async def work():
        async with Runtime().stream(Agent(ScriptedModel("word " * (size // 5)), max_tokens=size), "Go.", BUDGET) as run:
            assert len([event async for event in run]) > size / 20

    yield work


@case(500, "items")
async def structured_output(size):
    class Item(BaseModel):
        name: str
        count: int

    model = ScriptedModel(json.dumps({"value": [{"name": f"item {n}", "count": n} for n in range(size)]}))
    agent = Agent(model, output_type=list[Item], max_tokens=10**6)
    yield lambda: finish(Runtime(), agent)


@case(50, "tools")
async def many_tools(size):
    async def find(query: str, page: int = 1) -> str:
        """Search one of the archives."""
        return query

    def script(prompt):
        return "Done." if prompt.step else Say(tool_calls=[(name, {"query": name}) for name in prompt.tools])

    tools = [tool(name=f"find_{n}")(partial(find)) for n in range(size)]
    yield lambda: finish(Runtime(), Agent(ScriptedModel(script), tools=tools, max_tokens=10**5))


@case(1, "MB a result")
async def large_results(size):
    yield lambda: finish(Runtime(), looper(3, size * MB))


@case(2, "1 MB images")
async def images(size):
    files = [Attachment.from_bytes(secrets.token_bytes(MB), "image/png") for _ in range(size)]
    async with over_http("Done.") as (_, runtime):
        yield lambda: finish(runtime, Agent(MODEL), attachments=files)


@case(200, "messages")
async def history(size):
    messages = [kind("Some earlier words. " * 10) for _ in range(size // 2) for kind in (User, Reply)]
    yield lambda: finish(Runtime(), Agent(ScriptedModel()), history=messages)


@case(3, "levels")
async def nested_agents(size):
    agent = Agent(ScriptedModel(), name="helper")
    for _ in range(size):
        model = ScriptedModel(lambda prompt: "Done." if prompt.step else use("helper", task="Go."))
        agent = Agent(model, name="helper", tools=[agent.as_tool()])
    yield lambda: finish(Runtime(), agent, Envelope.uncapped())


async def chat(client, size):
    messages = [{"role": ("user", "assistant")[n % 2], "content": "Some earlier words. " * 10} for n in range(size + 1)]
    for _ in range(5):
        await client.messages.create(model="simulated", max_tokens=100, messages=messages)


@case(100, "messages")
async def scoped_client(size):
    async with over_http("Done.") as (_, runtime), runtime.envelope(BUDGET) as run:
        yield lambda: chat(run.client("anthropic"), size)


@case(100, "messages")
async def gateway(size):
    async with Simulator() as sim, Gateway("gateway.db", anthropic_url=sim.url, prices=PRICES) as proxy:
        await proxy.store.set_tenant("acme", budget=BUDGET)
        client = sim.clients["anthropic"].with_options(
            base_url=proxy.url, api_key=await create_key(proxy.store, "acme")
        )
        yield lambda: chat(client, size)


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


async def earmark(*arguments):
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("earmark"), *arguments, stdout=DEVNULL
    )
    assert await process.wait() == 0, arguments


@case(20, "tasks")
async def cli_run(size):
    async with Simulator(lambda p: {"tasks": [f"Task {n}" for n in range(size)]} if p.schema else "Found it.") as sim:
        model = ["--model", MODEL, "--price", "3/15", "--base-url", sim.url]
        yield lambda: earmark("run", "Go.", "--budget", BUDGET, "--workers", str(size), "--store", "runs.db", *model)


def reading(*command):
    async def read(size):
        async with Runtime(store="runs.db") as runtime:
            await finish(runtime, crew(size), Envelope(BUDGET, workers=size), run_id="wide", tenant="acme")
            for _ in range(size):
                await finish(runtime, Agent(ScriptedModel()), tenant="acme")
        yield lambda: earmark(*command, "--store", "runs.db")

    read.__name__ = f"cli_{command[0]}"
    return read


for command in (["runs"], ["show", "wide"], ["report"], ["tenant", "list"], ["prune"]):
    case(50, "runs and tasks")(reading(*command))


@case(4, "workers")
async def cli_plan(size):
    yield lambda: earmark("plan", "--budget", str(size), "--workers", str(size), "--price", "3/15")


def cpu_s():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def measure(set_up, size):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        async with set_up(size) as work:
            times = []
            for _ in range(4):  # the first also warms up
                started = cpu_s()
                await work()
                times.append(cpu_s() - started)
    return 1000 * min(times[1:])


async def main(options):
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_", "EARMARK_"))]:
        del os.environ[name]
    growth = {}
    print(f"{'':18}{'usual size':>22}{'ms':>10}{'ms at 10x':>11}{'growth':>8}")
    for name in options.names or CASES:
        set_up, usual, unit = CASES[name]
        small, large = await measure(set_up, usual), await measure(set_up, 10 * usual)
        growth[name] = round(large / small, 1)
        print(f"{name:18}{f'{usual:,} {unit}':>22}{small:10.1f}{large:11.1f}{growth[name]:8.1f}")
    if options.json:
        print(json.dumps(growth))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--json", action="store_true")
    asyncio.run(main(parser.parse_args()))
