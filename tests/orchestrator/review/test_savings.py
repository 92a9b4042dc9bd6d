from decimal import Decimal

import pytest

from earmark.agents import Agent
from earmark.orchestrator.review import report, show
from earmark.orchestrator.testing import use


def reader(pages):
    """A tool, and a script that reads so many pages with it, and writes notes when it is asked to."""
    done = []

    async def read(page: int) -> str:
        done.append(page)
        return " ".join(f"fact{page}x{number}" for number in range(1500))

    def script(prompt):
        is_for_notes = "notes" in prompt.lines[-1].text.lower()[:600]
        return "So far, so good." if is_for_notes or len(done) == pages else use("read", page=len(done))

    return read, script


async def test_caching_saved_the_difference_between_the_bills_with_and_without_it(serve, store, claude, clock):
    bills = []
    for caching in (False, True):
        read, script = reader(4)
        simulator, runtime = await serve(script, store=store, sim={"caching": caching})
        await runtime.run(Agent(claude, tools=[read], compact=False), "Read", "5", run_id=f"job-{caching}")
        bills.append(simulator.bill)
    saved = bills[0] - bills[1]
    assert (await show(store, "job-True")).savings.caching == saved > 0
    for since in (None, clock.at(11)):  # from the daily totals, and from the calls
        found = await report(store, since=since)
        assert found.savings.caching == found.models[0].cache_saved == found.hosts[0].cache_saved == saved


@pytest.mark.parametrize("caching", [False, True])
async def test_the_estimate_for_compacting_is_near_the_difference_between_the_bills(serve, claude, caching):
    bills = []
    for compact, budget in ((False, "50"), (True, "1.5")):
        read, script = reader(30)
        simulator, runtime = await serve(script, store=":memory:", sim={"caching": caching})
        agent = Agent(claude, tools=[read], compact=compact, max_tokens=1000)
        assert (await runtime.run(agent, "Read", budget, feature="long")).status == "complete"
        bills.append(simulator.bill)
    savings = (await report(runtime.store, feature="long")).savings
    assert savings.adaptations["compacted"] == 1
    assert savings.fitting == pytest.approx(bills[0] - bills[1], rel=Decimal("0.1"))


async def test_a_hosts_apis_are_added_up(serve, store):
    simulator, runtime = await serve(store=store)
    for model in ("openai:simulated", "openai-chat:simulated"):
        await runtime.run(Agent(model), "Go", "1")
    found = await report(store)
    assert (len(found.models), [(each.host, each.spent) for each in found.hosts]) == (2, [("openai", simulator.bill)])
