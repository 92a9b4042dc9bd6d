"""A capped branch has one model call in flight at a time."""

import asyncio
from contextvars import ContextVar, Token

from earmark.agents.errors import SetupError

inside: ContextVar[tuple[object, ...]] = ContextVar("earmark_inside", default=())
"""The calls that the running code is a part of: as their guard, their observer, or the reader of their stream."""


class Turn:
    __slots__ = ("_holder", "_lock")

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._holder: object = None

    async def take(self, call: object, path: str) -> Token[tuple[object, ...]]:
        around = inside.get()
        if self._holder in around:
            raise SetupError(
                f"{path} was called from inside its own call (a guard, an observer or an open stream), and would wait "
                "for itself; finish that call first, or use a child with a share of its own."
            )
        await self._lock.acquire()
        self._holder = call
        return inside.set((*around, call))

    def release(self, token: Token[tuple[object, ...]]) -> None:
        inside.reset(token)
        self._holder = None
        self._lock.release()
