from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Workflow
from earmark.orchestrator.testing import Say


async def test_one_sibling_goes_first_and_the_others_read_what_it_wrote(spread, claude):
    def script(prompt):
        return {"tasks": list("abcde")} if prompt.schema else Say("Done.", delay_s=0.5 * ("Your task" in prompt.task))

    team = Workflow(Planner(claude), Worker(claude, instructions="Now " * 8_000), Synthesizer(claude))
    sim, _, cluster = await spread(script, team, sim={"caching": True})
    result = await cluster.run("Report", "50")
    assert [each.cached_tokens >= 8_000 for each in sim.exchanges[1:-1]] == [False] + [True] * 4
    assert result.spent == sim.bill
