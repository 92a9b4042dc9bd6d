import re
from decimal import Decimal

import pytest

from earmark.orchestrator.policy import Summarize
from earmark.orchestrator.testing import use


def reads_the_cache(sim, index=-1):
    return sim.exchanges[index].cached_tokens >= 0.95 * sim.exchanges[index - 1].input_tokens


async def test_an_agent_that_is_out_of_steps_writes_up_from_the_cache(serve, model, library):
    job = library([50], 5_000)
    sim, runtime = await serve(job, sim={"caching": True})
    result = await runtime.run(job.agent(model, max_steps=10), "Report", "16")
    assert (result.agents[0].stop_reason, result.agents[0].steps) == ("max_steps_exceeded", 10)
    assert result.output.startswith("Found:") and len(job.facts_in(result.output)) == 10
    assert reads_the_cache(sim) and result.spent == sim.bill


async def test_an_agent_that_is_out_of_money_writes_up_from_the_cache(serve, model, library):
    job = library([50], 5_000)
    sim, runtime = await serve(job, sim={"caching": True})
    result = await runtime.run(job.agent(model, compact=False), "Report", "0.60")
    assert result.status == "partial" and job.facts_in(result.output) == job.pages_read
    assert reads_the_cache(sim) and result.spent == sim.bill <= Decimal("0.60")


async def test_a_write_up_pays_for_no_cache_write(serve_sonnet, sonnet, library):
    job = library([50], 5_000)
    sim, runtime = await serve_sonnet(job)
    await runtime.run(job.agent(sonnet, max_steps=4), "Report", "16")
    assert sim.exchanges[-1].cache_write_tokens == 0 < sim.exchanges[-2].cache_write_tokens


async def test_an_agent_that_loops_writes_up(serve, model, library):
    job = library([1])

    def looping(prompt):
        return job(prompt) if "Write up" in prompt.lines[-1].text else use("read", topic=0, page=0)

    _, runtime = await serve(looping)
    result = await runtime.run(job.agent(model), "Report", "16")
    assert (result.agents[0].stop_reason, result.output) == ("prompt_loop", "Found: FACT-0-0.")


async def test_an_agent_writes_up_before_its_deadline(serve, model, library, skip_ahead):
    job = library([50], before_page=lambda: skip_ahead(10))
    _, runtime = await serve(job)
    result = await runtime.run(job.agent(model), "Report", "16", deadline_s=100)
    assert result.agents[0].stop_reason == "deadline_exceeded" and result.output.startswith("Found:")
    assert len(job.facts_in(result.output)) >= 8


async def test_a_model_that_calls_a_tool_in_its_write_up_is_asked_again_without_tools(serve, model, library):
    job = library([50], 5_000)
    sim, runtime = await serve(
        lambda prompt: use("read", topic=0, page=prompt.step) if prompt.tools else job(prompt), sim={"caching": True}
    )
    result = await runtime.run(job.agent(model, max_steps=3), "Report", "16")
    assert len(job.facts_in(result.output)) == len(job.pages_read) == 3 and not sim.rejections


async def test_a_summary_that_a_policy_asks_for_reads_the_cache(serve, model, library, kinds):
    job = library([18], 5_000)
    sim, runtime = await serve(job, sim={"caching": True}, policy=lambda _: Summarize())
    result = await runtime.run(job.agent(model, compact=False), "Report", "0.70")
    first = next(n for n, each in enumerate(sim.exchanges) if "Summarize the" in each.prompt.lines[-1].text)
    assert "summarized" in kinds(result) and reads_the_cache(sim, first)


@pytest.mark.parametrize(("budget", "lines"), [("0.60", 1), ("50", 0)])
async def test_a_low_budget_is_told_in_one_line_that_leaves_the_cache_alone(serve, model, library, budget, lines):
    job = library([25], 5_000)
    sim, runtime = await serve(job, sim={"caching": True})
    result = await runtime.run(job.agent(model, compact=False), "Report", budget)
    told = re.findall(r"Budget: about (\d) more", sim.exchanges[-1].prompt.text)
    assert len(told) == lines and "Budget:" not in str(result.messages)
    assert all(reads_the_cache(sim, index) for index in range(2, len(sim.exchanges)))
    for steps in told:
        with_line = [each for each in sim.exchanges if "Budget:" in each.prompt.text]
        assert abs(len(with_line) - 1 - int(steps)) <= 1
