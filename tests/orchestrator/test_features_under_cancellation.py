"""Each feature, in a run that would never end: stopped by the money, and cancelled or timed out midway."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

import pytest

from earmark.agents import Agent, Approve, Attachment, Context, Planner, Reply, Synthesizer, User, Worker, tool
from earmark.orchestrator import RateLimit, Workflow
from earmark.orchestrator._runtime.branch import branch_of
from earmark.orchestrator.testing import Fault, Say

CAP = Decimal("1.00")
CLAUDE, OPENAI = "anthropic:claude-sonnet-4-6", "openai:simulated"
MIDWAY = 5
"""From this request on, a run that is to be cut short gets no answers."""

facts = itertools.count()


async def dig() -> str:
    return f"FACT-{next(facts)}"


@tool(usd="0.05")
async def buy() -> str:
    return await dig()


@tool(approval=True)
async def risk() -> str:
    return await dig()


async def recruit(context: Context) -> str:
    return (await context.spawn(agent(tools=[dig]), "Dig.")).report + await dig()


class Architect(Planner):
    graph = True


def agent(model=CLAUDE, kind=Agent, **options):
    return kind(model, **{"max_tokens": 2000, **options})


def relay():
    ping, pong = agent(name="ping", tools=[dig]), agent(OPENAI, name="pong", tools=[dig])
    ping.handoffs, pong.handoffs = [pong], [ping]
    return ping


def crew(tools=(dig,)):
    return Workflow(agent(kind=Architect), agent(kind=Worker, tools=tools), agent(kind=Synthesizer), rounds=999)


def endless(prompt):
    """Call every tool on offer, never give a valid typed answer, and always plan more."""
    if prompt.schema and "tasks" in prompt.schema["properties"]:
        return Say('{"tasks": ["a", "b", {"task": "c", "after": [1, 2], "weight": 2}]}')
    calls = [(name, {"task": "Dig."} if name == "expert" else {}) for name in prompt.tools]
    return Say("More.", calls, output_tokens=min(2000, prompt.max_tokens), thinking_tokens=100)


@dataclass
class Feature:
    work: Callable
    used: Callable
    """Whether the simulator and the settlements show that the feature took part."""
    run: dict = field(default_factory=dict)
    runtime: dict = field(default_factory=dict)
    down: str = ""


def sent(text):
    return lambda sim, calls: any(text in str(exchange.body) for exchange in sim.exchanges)


def charged(**expected):
    return lambda sim, calls: any(all(getattr(call, k) == v for k, v in expected.items()) for call in calls)


FILES = [Attachment.from_bytes(b"picture", "image/png"), Attachment.from_bytes(b"%PDF", "application/pdf")]
FEATURES = {
    "event stream": Feature(crew, charged(kind="stream")),
    "typed output": Feature(lambda: agent(output_type=int, repairs=999), charged(kind="structured")),
    "agent as tool": Feature(
        lambda: agent(tools=[dig, agent(name="expert", tools=[dig]).as_tool()]), charged(agent="agent/expert")
    ),
    "handoff": Feature(relay, charged(provider="openai")),
    "helpers": Feature(lambda: agent(tools=[recruit]), charged(agent="agent/agent")),
    "plan graph with review": Feature(lambda: crew(tools=()), charged(agent="planner-2")),
    "priced tool": Feature(lambda: agent(tools=[buy]), charged(provider="tool")),
    "approval": Feature(lambda: agent(tools=[risk]), sent("FACT-"), run={"approver": lambda approval: Approve()}),
    "attachments": Feature(lambda: agent(tools=[dig]), sent("application/pdf"), run={"attachments": FILES}),
    "history": Feature(
        lambda: agent(tools=[dig]), sent("Earlier."), run={"history": [User("Earlier. " * 2000), Reply("Yes.")]}
    ),
    "fallback": Feature(
        lambda: agent(tools=[dig], fallbacks=[OPENAI]), charged(provider="openai"), down="claude-sonnet-4-6"
    ),
    "hosted tool": Feature(
        lambda: agent(OPENAI, tools=[dig], hosted_tools=[{"type": "web_search"}], ceiling="0.25"),
        charged(declared=True),
    ),
    "rate limit": Feature(
        crew,
        lambda sim, calls: sim.peak == 1,
        runtime={"rate_limits": {"anthropic": RateLimit(concurrent=1, per_minute=60_000)}},
    ),
    "deadline": Feature(crew, charged(agent="worker-1"), run={"deadline_s": 100}),
}


@pytest.mark.parametrize("ending", ["money", "cancellation", "deadline"])
@pytest.mark.parametrize("name", FEATURES)
async def test_the_bill_stays_within_the_cap_and_every_hold_is_settled(serve, books, until, skip_ahead, name, ending):
    feature, branches, hung = FEATURES[name], [], []

    def script(prompt):
        if prompt.model == feature.down:
            return Fault(500, endless(prompt))
        if ending != "money" and len(sim.exchanges) >= MIDWAY:
            hung.append(prompt)
            return Fault("hang", endless(prompt))
        return endless(prompt)

    async def reserving(reservation, branch, record=books.reserving):
        branches.append(branch)
        await record(reservation, branch)

    async def run():
        options = feature.run | ({"deadline_s": 100} if ending == "deadline" else {})
        if name != "event stream":
            return await runtime.run(feature.work(), "Go.", CAP, **options)
        async with runtime.stream(feature.work(), "Go.", CAP, **options) as stream:
            async for _ in stream:
                pass
            return await stream.result()

    books.reserving = reserving
    sim, runtime = await serve(script, observer=books, limits={"max_attempts": 2, "grace_s": 0.05}, **feature.runtime)

    task = asyncio.create_task(run())
    await until(lambda: hung or task.done())
    if ending == "cancellation":
        task.cancel()
    elif ending == "deadline":
        skip_ahead(100)
    await until(task.done)
    assert task.cancelled() if ending == "cancellation" else task.result().text

    root = branch_of(branches[0]._state.parent)
    assert 0 < sim.bill <= root.spent <= CAP
    assert (root.held, root.available) == (0, CAP - root.spent)
    assert Counter(each.call_id for each in books.settlements) == dict.fromkeys((e.call_id for e in books.reserved), 1)
    assert sum(each.charge for each in books.settlements) == root.spent
    assert feature.used(sim, books.settlements)
    assert not sim.rejections
    assert root.spent > CAP / 2 if ending == "money" else root.assumed > 0
