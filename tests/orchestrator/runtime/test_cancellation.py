"""A call is cancelled after each number of turns of the event loop, until it gets to finish."""

import asyncio
import itertools

import anyio
import pytest

from earmark.orchestrator import Runtime
from earmark.orchestrator.testing import Fault, ScriptedModel


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def plain(branch, model):
    await branch.call(model, "Go.")


async def streamed(branch, model):
    async with branch.stream(model, "Go.") as stream:
        await stream.reply()


async def cancel(work, *, by, after, again):
    """Whether `work` finished before it could be cancelled."""
    stoppers = []

    async def cancellable():
        with anyio.CancelScope() as scope:
            async with asyncio.timeout(None) as timer:
                stoppers.append({"task": task.cancel, "timeout": lambda: timer.reschedule(0), "scope": scope.cancel})
                await work()

    task = asyncio.create_task(cancellable())
    await turns(1 + after)
    if task.done():
        task.result()
        return True
    stoppers[0][by]()
    delivered = by == "task"
    if again is not None:
        await turns(again)
        while task.cancel():
            await turns(1)
    _, stuck = await asyncio.wait([task], timeout=5)
    assert not stuck
    assert task.cancelled() or (not delivered and isinstance(task.exception(), TimeoutError | None))
    return False


@pytest.mark.parametrize("again", [None, 1, 3])
@pytest.mark.parametrize("by", ["task", "timeout", "scope"])
@pytest.mark.parametrize("call", [plain, streamed])
async def test_a_call_cancelled_at_any_point_leaves_no_hold_and_settles_once(books, call, by, again):
    async def script(prompt):
        await turns(2)
        return Fault(500, retry_after_s=0) if model.calls == 1 else "A reply in a few chunks of text."

    async def work():
        async with run.child("child", usd="1") as child:
            await call(child, model)

    endings = set()
    async with Runtime(guards=[lambda call: turns(1)], observer=books) as runtime:
        for after in itertools.count():
            model, tasks = ScriptedModel(script), asyncio.all_tasks()
            books.reserved.clear()
            books.settlements.clear()
            async with runtime.envelope("2") as run:
                finished = await cancel(work, by=by, after=after, again=again)

                assert (run.held, run.available) == (0, 2 - run.spent)
                assert [each.call_id for each in books.settlements] == [each.call_id for each in books.reserved]
                assert books.settlements == run.calls
                assert sum(each.charge > 0 for each in run.calls) == model.calls
                assert asyncio.all_tasks() == tasks
                endings |= {(each.outcome, each.basis) for each in run.calls}
            if finished:
                break
    assert endings >= {("cancelled", "assumed"), ("failed", "assumed"), ("completed", "measured")}


@pytest.mark.parametrize("by", ["task", "timeout", "scope"])
@pytest.mark.parametrize("call", [plain, streamed])
async def test_the_bill_is_covered_wherever_a_real_request_is_cancelled(serve, claude, books, call, by):
    sim, runtime = await serve(observer=books, limits={"max_steps": 10_000})
    async with runtime.envelope("1000") as run:
        await call(run, claude)
        for after in itertools.count(step=2):
            finished = await cancel(lambda: call(run, claude), by=by, after=after, again=None)
            assert run.held == 0
            if finished:
                break
    assert after > 0, "No request was cancelled."
    assert sim.bill <= run.spent
    assert len(sim.exchanges) <= sum(each.basis != "void" for each in run.calls)
    assert books.settlements == run.calls


@pytest.mark.parametrize("by", ["task", "timeout", "scope"])
async def test_a_call_cancelled_while_the_observer_is_asked_costs_nothing(serve, claude, books, by):
    async def reserving(reservation, run):
        {"task": call.cancel, "timeout": lambda: stoppers[1].reschedule(0), "scope": stoppers[0].cancel}[by]()
        await turns(3)

    async def cancellable():
        with anyio.CancelScope() as scope:
            async with asyncio.timeout(None) as timer:
                stoppers.extend([scope, timer])
                await run.call(claude, "Go.")

    books.reserving, stoppers = reserving, []
    sim, runtime = await serve(observer=books)
    async with runtime.envelope("1") as run:
        call = asyncio.create_task(cancellable())
        await asyncio.gather(call, return_exceptions=True)
    assert not sim.exchanges
    assert [(each.outcome, each.charge) for each in books.settlements] == [("cancelled", 0)]


async def test_a_call_cancelled_while_it_queues_for_the_turn_costs_nothing_and_blocks_nobody(until):
    model = ScriptedModel([Fault("hang"), "Hi"])
    async with Runtime().envelope("1") as run:
        flying, queued, last = (asyncio.create_task(run.call(model, "Go.")) for _ in range(3))
        await until(lambda: model.calls)
        flying.cancel()
        queued.cancel()
        assert (await asyncio.wait_for(last, 5)).text == "Hi"
    assert [call.outcome for call in run.calls] == ["cancelled", "completed"]
