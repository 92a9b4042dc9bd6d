"""Work that has to finish even though its caller is being cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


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
