import itertools
import re
from decimal import Decimal

import pytest

from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Envelope, Price, RunNotPermitted, SetupError, Workflow
from earmark.orchestrator.planning import forecast
from earmark.orchestrator.testing import Rates, Say

EXAMPLE = Envelope("2.50", planner="0.40", reserve="0.30", workers=4)
SIZE = {"context": 20_000, "reply": 1_200}
CLAUDE = "anthropic:claude-sonnet-4-6"
CENT = Decimal("0.01")


def text(tokens, mark=0):
    """What the simulator counts as one message of that many tokens."""
    return f"{mark:08}".ljust(4 * (tokens - 4), "x")


async def calls_until_refused(runtime, share, call):
    async with runtime.envelope(share) as run:
        for count in range(100):
            try:
                await call(run, count)
            except RunNotPermitted as refused:
                assert refused.reason == "workflow_budget_exceeded"
                return count
    pytest.fail("No call was refused.")


async def test_the_example_gives_four_workers_five_calls_each():
    plan = await forecast(EXAMPLE, Price(3, 15), **SIZE)
    assert (plan.workers, plan.worker.usd, plan.worker.calls) == (4, Decimal("0.45"), 5)
    assert (plan.planner.usd, plan.reserve.usd, plan.cost) == (Decimal("0.40"), Decimal("0.30"), Decimal("0.078"))
    assert plan.synthesis_fits and plan.fits


@pytest.mark.parametrize(
    ("model", "rates"),
    [
        (CLAUDE, Rates()),
        ("openai:gpt-6.1-sol", Rates("2", "10")),
        ("openai-chat:gpt-6.1-terra", Rates("1", "5")),
        (Price(3, 15), Rates(cache_write="3")),
    ],
    ids=["regional", "unasked-writes", "chat", "price-only"],
)
async def test_a_share_buys_in_a_real_run_the_calls_that_were_planned(serve, model, rates):
    sim = {"rates": rates, "caching": not isinstance(model, Price)}
    simulator, runtime = await serve(
        lambda _: Say("Done.", output_tokens=1_200), sim=sim, prices={"openai:own": Price(3, 15)}
    )
    marks, one = itertools.count(), await forecast(EXAMPLE, model, **SIZE)

    def call(run, _):
        return run.call(
            "openai:own" if isinstance(model, Price) else model, text(20_000, next(marks)), max_tokens=1_200
        )

    edge, counts = one.hold + 3 * one.cost, []
    wrapping = Decimal("0.0001") if "chat" in str(model) else 0  # a Chat prompt is counted with the JSON around it
    for share in (Decimal("0.45"), edge + wrapping, edge - Decimal("0.000001")):
        plan = await forecast(Envelope(share + 2, planner=1, reserve=1, workers=1), model, **SIZE)
        counts.append(await calls_until_refused(runtime, share, call))
        assert counts[-1] == plan.worker.calls
    assert counts[1:] == [4, 3]
    assert simulator.bill == sum(counts) * one.cost


@pytest.mark.parametrize("share", ["0.09", "0.11", "0.20", "0.45"])
async def test_caching_buys_in_a_real_run_the_calls_that_were_planned(serve, share):
    _, runtime = await serve(lambda _: Say("Done.", output_tokens=1_200), sim={"caching": True})

    def call(run, number):
        return run.call(CLAUDE, text(1_200, number), instructions=text(18_800), max_tokens=1_200, cache=True)

    plan = await forecast(Envelope(Decimal(share) + 2, planner=1, reserve=1, workers=1), CLAUDE, **SIZE)
    assert await calls_until_refused(runtime, share, call) == plan.worker.cached_calls


async def read(page: int) -> str:
    return f"Page {page}."


def team(limit=1_200):
    roles = Planner(CLAUDE, max_tokens=limit), Worker(CLAUDE, max_tokens=limit, tools=[read], cache=False)
    return Workflow(*roles, Synthesizer(CLAUDE, max_tokens=limit))


async def test_the_workers_of_a_real_workflow_get_the_planned_shares_and_calls(serve):
    def script(prompt):
        if prompt.schema:
            return {"tasks": ["A", "B", "C", "D"]}
        calls = [("read", {"page": prompt.step})] if prompt.tools else []
        return Say("Notes.", calls, output_tokens=1_200, input_tokens=20_000 if "worker in a" in prompt.text else None)

    _, runtime = await serve(script)
    plan = await forecast(EXAMPLE, CLAUDE, **SIZE)
    result = await runtime.run(team(), text(19_400), EXAMPLE)
    workers = [(agent.share, agent.steps) for agent in result.agents if agent.role == "worker"]
    assert workers == [(plan.worker.usd, plan.worker.calls)] * plan.workers == [(Decimal("0.45"), 5)] * 4


@pytest.mark.parametrize("budget", ["0.12", "0.22", "0.60", "2.50", "8"])
@pytest.mark.parametrize(("tasks", "limit"), [(None, None), (3, None), (None, 1_200)])
async def test_a_plain_budget_is_planned_as_a_real_run_shares_it(serve, budget, tasks, limit):
    plan, told = await forecast(budget, CLAUDE, **SIZE, tasks=tasks, max_tokens=limit), []

    def script(prompt):
        told.extend(re.findall(r"pays for (\d+) tasks", prompt.task))
        return {"tasks": [f"T{n}" for n in range(tasks or plan.tasks)]} if prompt.schema else "Done."

    _, runtime = await serve(script)
    workflow = Workflow(
        Planner(CLAUDE, max_tokens=limit),
        Worker(CLAUDE, max_tokens=limit, tools=[read]),
        Synthesizer(CLAUDE, max_tokens=limit),
    )
    agents = (await runtime.run(workflow, "Compare heat pumps. " * 10, budget)).agents
    assert told == ([str(plan.tasks)] if plan.planner else [])
    assert abs(next(agent.share for agent in agents if agent.role == "worker") - plan.worker.usd) < CENT


@pytest.mark.parametrize("budget", ["0.50", "2.50", "50"])
async def test_a_plain_budget_fits(budget):
    plan = await forecast(budget, CLAUDE, **SIZE, min_calls=3)
    assert plan.fits and plan.rebalances and plan.all_workers.usd + plan.reserve.usd == plan.budget


async def test_a_plan_says_when_the_run_would_be_refused(serve):
    _, runtime = await serve()
    envelope = Envelope("2.50", reserve="0.01")
    with pytest.raises(RunNotPermitted, match="raise the reserve"):
        await runtime.run(team(), "Compare", envelope)
    (problem,) = (await forecast(envelope, CLAUDE, **SIZE)).problems
    assert "would be refused" in problem and "raise the reserve" in problem


@pytest.mark.parametrize(
    ("envelope", "options", "problem"),
    [
        (EXAMPLE, {"min_calls": 6}, "A worker needs $0.4873 for 6 calls and gets $0.4500"),
        (Envelope("2.50", reserve="0.08"), {}, "Synthesis needs up to $0.0973 and the reserve is $0.0800"),
        (Envelope("2.50", planner="0.001"), {}, "Planning needs up to"),
        (Envelope("2.50"), {"min_calls": 8, "tasks": 4}, "4 tasks need $2.5153 for 8 calls each"),
        (Envelope("2.50", rebalance=False), {"min_calls": 12}, "A worker needs $0.9553 for 12 calls and gets"),
        (Envelope("50"), {"context": 99_000}, "100,200 tokens is beyond the model's window of 100,000"),
    ],
)
async def test_a_plan_that_does_not_fit_says_why(envelope, options, problem):
    plan = await forecast(envelope, Price(3, 15, context_window=100_000), **SIZE | options)
    assert not plan.fits and [problem in each for each in plan.problems] == [True]


async def test_a_long_prompt_is_planned_at_its_dearer_rates():
    short, long = [await forecast(5, "anthropic:claude-haiku-5-5", context=n, reply=1_000) for n in (90_000, 110_000)]
    assert (short.cost, long.cost) == (Decimal("0.0095"), Decimal("0.0575"))


async def test_a_higher_output_limit_raises_the_hold_to_its_floor_and_not_the_cost():
    tight, usual = [await forecast(EXAMPLE, Price(3, 15), **SIZE, max_tokens=limit) for limit in (None, 8_192)]
    assert (usual.cost, usual.hold - tight.hold) == (tight.cost, (2_560 - 1_200) * Decimal("0.000015"))


async def test_a_free_model_has_no_limit_on_calls():
    plan = await forecast(0, Price(0, 0), **SIZE, min_calls=1_000)
    assert plan.worker.calls is None and plan.fits


@pytest.mark.parametrize(
    ("envelope", "model", "options", "said"),
    [
        (Envelope.uncapped(), CLAUDE, {}, "no cap"),
        (1, "anthropic:claude-sonet-5-6", {}, "closest is claude-sonnet-5-6"),
        (1, CLAUDE, {"context": 0}, "above zero"),
        (1, CLAUDE, {"tasks": 10**9}, "from 1 to 100,000"),
        (1, CLAUDE, {"max_tokens": 1_000}, "cut off"),
    ],
)
async def test_what_can_not_be_planned_is_refused(envelope, model, options, said):
    with pytest.raises(SetupError, match=said):
        await forecast(envelope, model, **SIZE | options)


async def test_a_model_that_reasons_past_its_limit_is_planned_with_a_ceiling():
    without, declared = [
        await forecast("4", "xai:grok-4.7", context=20_000, reply=1_200, ceiling=each) for each in (None, "0.20")
    ]
    assert "declare a ceiling" in without.problems[0] and "max_tokens" not in without.problems[0]
    assert declared.fits and declared.hold == Decimal("0.20")
