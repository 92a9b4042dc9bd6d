"""An attempt that fails after it may have been billed is charged its whole hold."""

import pytest

from earmark.orchestrator.testing import Fault


@pytest.mark.parametrize(("budget", "shrinks"), [("2", True), ("500", False)])
async def test_holds_shrink_once_lost_attempts_have_cost_real_money(serve_sonnet, sonnet, library, budget, shrinks):
    job, faults = library([5], 4_000), [Fault(500)]
    sim, runtime = await serve_sonnet(lambda prompt: faults.pop() if faults and prompt.step == 1 else job(prompt))
    result = await runtime.run(job.agent(sonnet), "Report", budget)
    lost, later = result.calls[1], result.calls[3]
    assert (2 * later.worst_case < lost.worst_case) == shrinks
    assert len(job.facts_in(result.output)) == 5 and sim.bill <= result.spent


async def test_a_lost_write_up_is_made_again_with_a_top_up(serve_sonnet, sonnet, library):
    job, faults = library([40] * 4, 4_000), [Fault(500)]

    def script(prompt):
        return faults.pop() if faults and "Write up what" in prompt.lines[-1].text else job(prompt)

    sim, runtime = await serve_sonnet(script)
    result = await runtime.run(job.team(sonnet, compact=False), "Report", "2")
    assert not faults and all(agent.output for agent in result.agents) and sim.bill <= result.spent
    assert job.facts_in(result.output) == sorted(job.pages_read)
