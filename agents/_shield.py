"""Work whose lifetime differs from its caller's: it must finish first, or it may be left behind."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

GRACE_S = 0.5
"""How long cancelled work has to clear up before it is left behind."""
_left_behind: set[asyncio.Task[None]] = set()
"""The event loop keeps only weak references to its tasks."""


async def to_completion(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` as its own task and wait for it, through any number of cancellations, which are raised afterwards.

    A shield alone is not enough: anyio's yields to `task.cancel()`, and asyncio's lets the caller run on ahead.
    """
    task = asyncio.create_task(work)
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled:
        if not task.cancelled():
            cancelled.__cause__ = task.exception()
        raise cancelled
    return task.result()


async def abandonable(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` as its own task, so that the caller can be cancelled even if `work` ignores its cancellation."""
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(_report(work, outcome))
    try:
        value, error = await outcome
    except asyncio.CancelledError:
        if task.cancel():
            _left_behind.add(task)
            task.add_done_callback(_left_behind.discard)
            await to_completion(asyncio.wait([task], timeout=GRACE_S))
        if task.done():
            work.close()  # it may never have started
        raise
    if error:
        raise error
    result: T = value
    return result


async def _report(work: Coroutine[Any, Any, Any], outcome: asyncio.Future[tuple[Any, BaseException | None]]) -> None:
    """Every error goes to the caller: a `SystemExit` that ended a task would stop the whole event loop."""
    value, error = None, None
    try:
        value = await work
    except GeneratorExit:  # the loop has closed
        raise
    except BaseException as raised:
        error = raised
    if not outcome.done():
        outcome.set_result((value, error))
