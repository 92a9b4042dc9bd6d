from decimal import Decimal

from earmark.orchestrator import Envelope
from earmark.orchestrator.review import formatting, report


async def test_runs_that_a_suggestion_claims_to_cover_do_complete_under_it(serve, store, team, reading):
    _, runtime = await serve(reading, store=store)
    sizes = [1, 2, 3, 4] * 5 + [15]
    for pages in sizes:
        await runtime.run(team, f"Read {pages} pages", "5", feature="reading")
    (split,) = (await report(store)).suggestions
    assert (split.feature, split.workers, split.runs, split.covered, split.current) == ("reading", 2, 21, 20, 5)
    assert split.budget == split.planner + split.reserve + 2 * split.share < Decimal("0.60")
    assert eval(formatting.as_code(split), {"Envelope": Envelope}) == split.envelope
    results = [await runtime.run(team, f"Read {pages} pages", split.envelope) for pages in (4, 15)]
    assert [result.status for result in results] == ["complete", "partial"]


async def test_runs_that_ran_out_raise_the_share_and_are_never_counted_as_covered(serve, store, team, reading):
    _, runtime = await serve(reading, store=store)
    tight = Envelope("0.40", planner="0.05", reserve="0.05", workers=2)
    for pages in (1, 1, 30, 30):
        await runtime.run(team, f"Read {pages} pages", tight)
    assert (await report(store)).suggestions == []
    await runtime.run(team, "Read 30 pages", tight)
    (split,) = (await report(store)).suggestions
    assert (split.feature, split.runs, split.covered, split.ran_out) == (None, 5, 2, 3)
    assert split.share > Decimal("0.15")
