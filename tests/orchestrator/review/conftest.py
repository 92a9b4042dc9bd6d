from datetime import UTC, datetime
from functools import partial

import pytest

from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Store, Workflow
from earmark.orchestrator.testing import Say

MIDNIGHT = datetime(2026, 3, 10, tzinfo=UTC).timestamp()


class Clock:
    """It stands still at noon until it is set, in hours from the midnight before."""

    def __init__(self):
        self.hours = 12

    def __call__(self):
        return MIDNIGHT + 3600 * self.hours

    def at(self, hours):
        return datetime.fromtimestamp(MIDNIGHT + 3600 * hours, UTC)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def store(location, clock):
    async with Store(location, clock=clock, lease_s=10**8) as store:
        yield store


async def _nothing():
    pass


@pytest.fixture
def pay():
    """Charge an exact amount to a branch, without a model."""
    return lambda branch, usd: branch.pay("fee", usd, _nothing)


@pytest.fixture
async def spend(serve, store, run_paying):
    _, runtime = await serve(store=store)
    return partial(run_paying, runtime)


async def read_page(number: int) -> str:
    """Read one page."""
    return f"Page {number} says something new."


@pytest.fixture
def team(claude):
    worker = Worker(claude, tools=[read_page], max_tokens=2000)
    return Workflow(Planner(claude, max_tokens=1000), worker, Synthesizer(claude, max_tokens=1000))


@pytest.fixture
def reading():
    """A script for `team`: two workers each read as many pages as the run's task names, at about 3 cents a page."""

    def script(prompt):
        if prompt.schema:
            return {"tasks": ["First half", "Second half"]}
        if prompt.task.startswith("Task:"):
            return Say("The answer.", output_tokens=500)
        if prompt.tools and prompt.step < int(prompt.task.partition("Read ")[2].split()[0]):
            return Say(tool_calls=[("read_page", {"number": prompt.step})], output_tokens=1800)
        return "The findings."

    return script
