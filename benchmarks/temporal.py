"""Throughput on Temporal at one, two and four worker processes, and what Temporal adds to each agent.

    python benchmarks/temporal.py --temporal HOST:PORT --postgres URL [--json] [--quick]

The model is simulated. It makes a database of its own on that server, and drops it.
"""

import argparse
import asyncio
import json
import os
import secrets
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from databases import new_postgres

from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Envelope, Runtime, Workflow
from earmark.orchestrator.temporal import Cluster
from earmark.orchestrator.testing import Say, Simulator, use

MODEL = "anthropic:claude-sonnet-4-6"
SLOTS = 8
CALL_S = 1.0


async def look_up(topic: str) -> str:
    """Find a fact."""
    return f"A fact about {topic}."


workflow = Workflow(Planner(MODEL), Worker(MODEL, tools=[look_up]), Synthesizer(MODEL))


def script(prompt):
    """The task says how many agents there are, and how long each of their two calls takes."""
    agents, call_s = prompt.task.partition("Study ")[2].split()[:2]
    if prompt.schema:
        return {"tasks": [f"topic {number}" for number in range(int(agents))]}
    if prompt.task.startswith("Task:"):
        return "The answer."
    say = Say("Found it.") if prompt.step else use("look_up", topic="it")
    say.delay_s = float(call_s)
    return say


@asynccontextmanager
async def workers(count, options, queue, url):
    command = [
        Path(sys.executable).with_name("earmark"),
        "worker",
        "--workflow",
        f"{Path(__file__).resolve()}:workflow",
    ]
    command += ["--temporal", options.temporal, "--store", options.store, "--queue", queue, "--slots", str(SLOTS)]
    environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "simulated"}
    started = [
        await asyncio.create_subprocess_exec(*command, env=environment, stderr=asyncio.subprocess.PIPE)
        for _ in range(count)
    ]
    try:
        for process in started:
            assert b"Working on" in (line := await process.stderr.readline()), line
        yield
    finally:
        for process in started:
            process.terminate()
            await process.communicate()


async def timed(run, agents, call_s, at_once):
    started = time.perf_counter()
    result = await run(f"Study {agents} {call_s} things.", Envelope("1000", workers=at_once))
    assert (result.status, len(result.calls)) == ("complete", 2 * agents + 2), result
    return time.perf_counter() - started


async def main(options):
    agents, figures = 32 if options.quick else 128, {}
    async with Simulator(script) as sim, Runtime(store=options.store, clients=sim.clients) as runtime:
        for count in (1, 2, 4):
            queue = f"benchmark-{secrets.token_hex(4)}"
            async with (
                Cluster(options.temporal, runtime, workflow, queue=queue) as cluster,
                workers(count, options, queue, sim.url),
            ):
                await timed(cluster.run, count * SLOTS, 1, count * SLOTS)  # so that every process has loaded its SDK
                rate = agents / await timed(cluster.run, agents, CALL_S, agents)
                figures[f"agents_per_s_{count}"] = round(rate, 2)
                possible = count * SLOTS / (2 * CALL_S)
                print(f"{count} x {SLOTS} slots: {rate:5.1f} agents a second, of a possible {possible:g}")
                if count == 1:
                    remote_s = await timed(cluster.run, agents, 0, 1)

        async def locally(task, envelope):
            return await runtime.run(workflow, task, envelope)

        await timed(locally, 4, 0, 1)
        local_s = await timed(locally, agents, 0, 1)
    figures["overhead_ms_per_agent"] = round(1000 * (remote_s - local_s) / (agents + 2), 1)
    print(f"One after another, an agent takes {figures['overhead_ms_per_agent']} ms longer than in one process.")
    if options.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--temporal", required=True)
    parser.add_argument("--postgres", required=True, metavar="URL")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    with new_postgres(options.postgres) as options.store:
        asyncio.run(main(options))
