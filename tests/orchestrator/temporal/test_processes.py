"""Real `earmark worker` processes, on PostgreSQL."""

import asyncio
import json
import re
import secrets
import signal
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from earmark.orchestrator import Envelope, Runtime
from earmark.orchestrator.temporal import Cluster
from earmark.orchestrator.testing import Say, Simulator, use

EARMARK = str(Path(sys.executable).with_name("earmark"))
TEAM = '''
from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Workflow

MODEL = "anthropic:claude-sonnet-4-6"


async def dig(topic: str) -> str:
    """Find a fact."""
    return f"FACT-{topic}"


workflow = Workflow(Planner(MODEL), Worker(MODEL, tools=[dig], max_tokens=100), Synthesizer(MODEL))
'''


def reply(prompt, tasks):
    if prompt.schema:
        return {"tasks": [f"t{number}" for number in range(tasks)]}
    facts = " ".join(sorted(set(re.findall(r"FACT-\w+", prompt.text))))
    if prompt.task.startswith("Task:"):
        return f"Answer from {facts}"
    return Say(facts) if prompt.step else use("dig", topic=prompt.task.rpartition(" ")[2])


@pytest.fixture
async def machines(temporal, queue, new_postgres, tmp_path, monkeypatch):
    (tmp_path / "team.py").write_text(TEAM)
    store, started = new_postgres(), []
    shared = [
        "--workflow",
        f"{tmp_path / 'team.py'}:workflow",
        "--temporal",
        temporal,
        "--queue",
        queue,
        "--store",
        store,
    ]

    async def start(*arguments, url=None):
        if url:
            monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        pipes = {
            "stdout": asyncio.subprocess.PIPE,
            "stderr": asyncio.subprocess.PIPE,
            "stdin": asyncio.subprocess.DEVNULL,
        }
        started.append(process := await asyncio.create_subprocess_exec(EARMARK, *arguments, *shared, **pipes))
        return process

    start.store = store
    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_a_run_survives_one_worker_killed_and_another_paused_past_its_lease(machines, temporal, queue, until):
    second_calls, stalled, thawed = Counter(), asyncio.Event(), asyncio.Event()

    async def script(prompt):
        if prompt.step == 1:
            second_calls[prompt.task] += 1
            await (stalled if second_calls[prompt.task] == 1 else thawed).wait()
        return reply(prompt, 64)

    namespace = {}
    exec(TEAM, namespace)
    async with Simulator(script) as sim, Runtime(store=machines.store) as runtime:
        await runtime.store.set_tenant("acme", budget="2.50")
        workers = [await machines("worker", "--slots", "22", "--lease", "2", url=sim.url) for _ in range(3)]
        for worker in workers:
            assert b"Working on the queue" in await worker.stderr.readline()
        async with Cluster(temporal, runtime, namespace["workflow"], queue=queue, heartbeat_s=5) as cluster:
            envelope = Envelope("2.50", planner="0.40", reserve="0.30", workers=64)
            handle = await cluster.submit("Dig.", envelope, tenant="acme", run_id=f"run_{secrets.token_hex(6)}")
            async with asyncio.timeout(180):
                while len(second_calls) < 64:
                    await asyncio.sleep(0.05)
                before_the_kill = len(sim.exchanges)
                workers[0].kill()
                workers[1].send_signal(signal.SIGSTOP)
                stalled.set()
                while sum(count > 1 for count in second_calls.values()) < 22:  # the third is busy with their agents
                    await asyncio.sleep(0.05)
                workers[1].send_signal(signal.SIGCONT)
                thawed.set()
                result = await handle.result()
        tenant = await runtime.store.tenant("acme")

    assert result.status == "complete"
    assert len(set(re.findall(r"FACT-\w+", result.output))) == 64
    assert sim.bill <= tenant.spent <= Decimal("2.50")
    assert tenant.held == 0
    assert sum(call.error == "lease_expired" for call in result.calls) >= 20
    assert all(agent.spent <= agent.share == Decimal("0.028125") for agent in result.agents if agent.role == "worker")
    assert [each.prompt.task[:5] for each in sim.exchanges[before_the_kill:] if each.prompt.step == 0] == ["Task:"]


async def test_earmark_run_submits_to_workers_that_stop_cleanly(machines):
    async with Simulator(lambda prompt: reply(prompt, 2)) as sim:
        worker = await machines("worker", url=sim.url)
        await worker.stderr.readline()
        run = await machines("run", "Dig.", "--budget", "2.50", "--json")
        printed, errors = await asyncio.wait_for(run.communicate(), 90)
        worker.terminate()
        assert await asyncio.wait_for(worker.wait(), 60) == 0

    assert run.returncode == 0, errors
    result = json.loads(printed)
    assert (result["output"], Decimal(result["spent"])) == ("Answer from FACT-t0 FACT-t1", sim.bill)


async def test_the_first_ctrl_c_lets_the_calls_in_flight_finish(machines):
    in_flight, gate = asyncio.Event(), asyncio.Event()

    async def script(prompt):
        if prompt.step == 1:
            in_flight.set()
            await gate.wait()
        return reply(prompt, 1)

    async with Simulator(script) as sim, asyncio.timeout(90):
        await (await machines("worker", url=sim.url)).stderr.readline()
        run = await machines("run", "Dig.", "--budget", "2.50", "--json")
        await in_flight.wait()
        run.send_signal(signal.SIGINT)
        await run.stderr.readuntil(b"Letting the calls in flight finish")
        await asyncio.sleep(1.5)  # a cancellation would have reached the worker by now
        gate.set()
        result = json.loads((await run.communicate())[0])

    assert (run.returncode, result["output"], Decimal(result["spent"])) == (130, "Answer from FACT-t0", sim.bill)
