"""A reply that is read as it is written."""

import asyncio
from typing import Self

from earmark.agents.branch import Settings
from earmark.agents.errors import SetupError, Stopped
from earmark.agents.messages import Message, Reply
from earmark.orchestrator.runtime.call.charge import ABANDONED
from earmark.orchestrator.runtime.call.pump import Pump
from earmark.orchestrator.runtime.talk.conversation import Conversation
from earmark.orchestrator.runtime.tree.scope import Scope
from earmark.orchestrator.runtime.tree.turn import inside


class ReplyStream:
    """Enter it with `async with`, and iterate over its text. Leaving before the end is charged the hold."""

    def __init__(self, scope: Scope, settings: Settings, messages: list[Message]) -> None:
        self._scope, self._settings, self._messages = scope, settings, messages
        self._pump: Pump[Reply] | None = None

    async def __aenter__(self) -> Self:
        pump = Pump[Reply](self._scope.chain.limits.stream_idle_s)
        await pump.start(self._call(pump))
        self._pump, self._around = pump, inside.get()
        inside.set((*self._around, pump))
        return self

    async def _call(self, pump: Pump[Reply]) -> Reply:
        reply = await Conversation(self._scope, self._settings, self._messages, pump).reply()
        await self._scope.commit()
        return reply

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        inside.set(self._around)
        await self._open.close(abandoned=kind is not asyncio.CancelledError)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if chunk := await self._open.read():
            return chunk.text
        raise StopAsyncIteration

    async def reply(self) -> Reply:
        """Read to the end, and give the whole reply with its usage and cost."""
        task = self._open.task
        while not task.done() and await self._open.read():
            pass
        if task.cancelled():
            raise Stopped(ABANDONED, "The stream was left before its end, so there is no whole reply.")
        return task.result()

    @property
    def _open(self) -> Pump[Reply]:
        if self._pump is None:
            raise SetupError("A stream must be entered first: `async with branch.stream(...) as stream`.")
        return self._pump
