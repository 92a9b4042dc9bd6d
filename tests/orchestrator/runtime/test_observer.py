import asyncio
from contextlib import suppress

import pytest

from earmark.agents import Agent
from earmark.guards import Limits
from earmark.orchestrator import CallRefused, Envelope, ObserverError, RunNotPermitted, Runtime, Stopped
from earmark.orchestrator.testing import Fault, Say, ScriptedModel


def raising(error):
    def method(record, run):
        raise error

    return method


async def test_reserving_comes_after_the_hold_and_before_anything_is_sent(serve, model):
    seen = []

    class Host:
        def reserving(self, reservation, run):
            seen.append((reservation, run.held, len(sim.exchanges)))

        def settled(self, settlement, run):
            seen.append((settlement, run.held, run.spent))

    sim, runtime = await serve()
    async with runtime.envelope("1", observer=Host(), tenant="acme", feature="chat", run_id="r1") as run:
        await run.call(model, "Go.")

    (reservation, held, sent), (settlement, still_held, spent) = seen
    assert (held, sent, still_held) == (reservation.worst_case, 0, 0)
    assert f"{reservation.provider}:{reservation.model}" == model
    assert (settlement.call_id, settlement.outcome, settlement.usage_known) == (reservation.call_id, "completed", True)
    assert (settlement.tenant, settlement.feature, settlement.run_id) == ("acme", "chat", "r1")
    assert settlement.charge == spent == sim.bill
    assert settlement.usage[:2] == (sim.exchanges[0].input_tokens, sim.exchanges[0].output_tokens)


async def test_the_observer_is_told_each_kind_and_each_outcome_once(books, until):
    model = ScriptedModel(["Hi", {"value": 1}, Fault(400), "Several chunks of text. " * 9, Fault("hang")])
    async with Runtime(observer=books, limits=Limits(grace_s=0)).envelope("5") as run:
        await run.call(model, "Go.")
        await run.call(model, "Go.", output_type=int)
        with suppress(Stopped):
            await run.call(model, "Go.")
        async with run.stream(model, "Go."):
            pass
        call = asyncio.create_task(run.call(model, "Go."))
        await until(lambda: model.calls == 5)
        call.cancel()
        await asyncio.wait([call])
    assert [(each.kind, each.outcome, each.usage_known) for each in books.settlements] == [
        ("text", "completed", True),
        ("structured", "completed", True),
        ("text", "failed", False),
        ("stream", "abandoned", False),
        ("text", "cancelled", False),
    ]
    assert [each.call_id for each in books.reserved] == [each.call_id for each in books.settlements]


@pytest.mark.parametrize(
    ("error", "reason"),
    [(CallRefused("org_budget_exhausted"), "org_budget_exhausted"), (OSError("down"), "call_refused_by_host")],
)
async def test_a_veto_releases_the_hold_without_charge(serve, claude, books, error, reason):
    books.reserving = raising(error)
    sim, runtime = await serve(observer=books)
    async with runtime.envelope("1") as run:
        with pytest.raises(RunNotPermitted) as refused:
            await run.call(claude, "Go.")
        assert (run.remaining, run.held) == (1, 0)
    assert (refused.value.reason, refused.value.__cause__) == (reason, error)
    assert (sim.exchanges, books.settlements) == ([], [])


@pytest.mark.parametrize("code", ["Org_Budget", "x" * 65, ""])
def test_a_malformed_code_is_an_error_where_it_is_written(code):
    with pytest.raises(ValueError, match="reason code"):
        CallRefused(code)
    assert CallRefused("x" * 64)


async def test_a_call_that_a_guard_refuses_never_reaches_the_observer(books):
    await Runtime(observer=books).run(Agent(ScriptedModel()), "Go.", "0.001")
    assert (books.reserved, books.settlements) == ([], [])


@pytest.mark.parametrize("how", ["text", "typed", "stream"])
async def test_if_settled_raises_the_charge_stands_and_the_reply_is_attached(serve, claude, books, how):
    books.settled = raising(error := OSError("down"))
    sim, runtime = await serve([{"value": 1}], observer=books)
    async with runtime.envelope("1") as run:
        with pytest.raises(ObserverError) as failed:
            if how == "stream":
                async with run.stream(claude, "Go.") as stream:
                    await stream.reply()
            else:
                await run.call(claude, "Go.", output_type=int if how == "typed" else None)
    assert (failed.value.reply.text, failed.value.__cause__) == ('{"value":1}', error)
    assert failed.value.spent == run.spent == sim.bill > 0


async def test_an_agent_whose_observer_fails_keeps_the_reply_among_its_findings(books):
    books.settled = raising(OSError())
    result = await Runtime(observer=books).run(Agent(ScriptedModel([Say("Paid for.", [("dig", {})])])), "Go.", "1")
    assert (result.agents[0].stop_reason, result.text) == ("observer_failed", "Paid for.")
    assert result.messages[-1].results[0].failed


async def test_an_observer_that_fails_does_not_swallow_a_cancellation(books, until):
    books.settled = raising(OSError())
    model = ScriptedModel([Fault("hang")])
    run = asyncio.create_task(Runtime(observer=books).run(Agent(model), "Go.", "1"))
    await until(lambda: model.calls)
    run.cancel()
    await asyncio.wait([run])
    assert run.cancelled()


@pytest.mark.parametrize(("method", "reason"), [("reserving", "call_refused_by_host"), ("settled", "observer_failed")])
async def test_an_observer_that_hangs_does_not_hang_the_run(books, method, reason):
    setattr(books, method, lambda *_: asyncio.Event().wait())
    runtime = Runtime(observer=books, limits=Limits(observer_timeout_s=0.02))
    assert (await runtime.run(Agent(ScriptedModel()), "Go.", "1")).agents[0].stop_reason == reason


async def test_the_turn_is_free_during_settled(books):
    model = ScriptedModel()

    async def settled(settlement, run):
        if model.calls == 1:
            await run.call(model, "Describe that call.")

    books.settled = settled
    async with Runtime(observer=books).envelope("1") as run:
        await asyncio.wait_for(run.call(model, "Go."), 5)
    assert model.calls == 2


async def test_children_inherit_the_observer_and_cannot_replace_it(books):
    async with Runtime().envelope("1", observer=books) as run, run.child("a", usd="0.50") as a, a.child("b") as b:
        await b.call(ScriptedModel(), "Go.")
        with pytest.raises(TypeError):
            run.child("c", observer=None)
    assert [each.agent for each in books.settlements] == ["a/b"]


async def test_the_runtimes_observer_serves_only_runs_without_their_own(books):
    own, runtime, agent = type(books)(), Runtime(observer=books), Agent(ScriptedModel())
    await runtime.run(agent, "Go.", "1", run_id="own", observer=own)
    await runtime.run(agent, "Go.", "1", run_id="none", observer=None)
    assert [[each.run_id for each in observer.settlements] for observer in (own, books)] == [["own"], ["none"]]


async def test_an_observer_that_is_an_empty_collection_is_still_asked():
    class Entries(list):
        reserving = staticmethod(raising(CallRefused("org_budget_exhausted")))

        def settled(self, settlement, run):
            self.append(settlement)

    result = await Runtime().run(Agent(ScriptedModel()), "Go.", "1", observer=Entries())
    assert result.agents[0].stop_reason == "org_budget_exhausted"


@pytest.mark.parametrize("on_runtime", [True, False])
async def test_an_observer_on_a_run_with_no_cap_is_refused(books, on_runtime):
    runtime, options = (Runtime(observer=books), {}) if on_runtime else (Runtime(), {"observer": books})
    with pytest.raises(RunNotPermitted) as refused:
        await runtime.run(Agent(ScriptedModel()), "Go.", Envelope.uncapped(), **options)
    assert refused.value.reason == "budget_observer_uncapped"
