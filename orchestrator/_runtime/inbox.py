"""Passing what other processes have asked through the store to the runs of this one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import Context
from typing import TypeAlias, TypeVar

from earmark.orchestrator._runtime.control import RunControl
from earmark.orchestrator._store import requests
from earmark.orchestrator._store.backend import Backend
from earmark.orchestrator._store.batch import Write
from earmark.orchestrator._store.database import StoreError, StoreUnavailable
from earmark.orchestrator._store.requests import ControlRequest

K = TypeVar("K")
V = TypeVar("V")

POLL_S = 0.5
Forward: TypeAlias = Callable[[ControlRequest], Awaitable[object]]


class Inbox:
    """One question to the store serves all the runs of an event loop. A request may be delivered more than once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._controls: dict[tuple[str, str], list[RunControl]] = {}
        self._runners: dict[str, list[Forward]] = {}
        self._polling: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def for_run(self, run: str, tenant: str, control: RunControl) -> AbstractContextManager[None]:
        return self._listening(self._controls, (run, tenant), control)

    def for_runner(self, runner: str, forward: Forward) -> AbstractContextManager[None]:
        """For all the runs of a runner, wherever they are being worked on."""
        return self._listening(self._runners, runner, forward)

    @contextmanager
    def _listening(self, table: dict[K, list[V]], key: K, listener: V) -> Iterator[None]:
        table.setdefault(key, []).append(listener)
        if not self._polling:  # a run that ends within the first interval never asks
            self._poll_later()
        try:
            yield
        finally:
            table[key].remove(listener)
            if not table[key]:
                del table[key]
            if self._polling and not (self._controls or self._runners):
                self._polling.cancel()
                self._polling = None

    async def check_run(self, run: str, tenant: str) -> None:
        """Without waiting for the next look at all of them."""
        if (run, tenant) in self._controls:
            with suppress(StoreUnavailable, StoreError):
                for request in await self._backend.apply(lambda db, _: requests.of_run(db, run, tenant)):
                    self._grant(request)

    def _grant(self, request: ControlRequest) -> None:
        for control in self._controls.get(request[:2], ()):
            control.grant(request)

    async def check(self) -> None:
        lease, runners = self._backend.lease.id, list(self._runners)
        with suppress(StoreUnavailable, StoreError):  # the runs themselves meet that, and say so
            asked = await self._backend.commit(
                Write("", "", rule=lambda db, _: requests.for_process(db, lease, runners))
            )
            for runner, request in asked:
                self._grant(request)
                for forward in self._runners.get(runner, [])[:1]:
                    await forward(request)

    def _poll_later(self) -> None:
        def start() -> None:
            self._polling = asyncio.create_task(self._poll())

        self._polling = asyncio.get_running_loop().call_later(POLL_S, start, context=Context())

    async def _poll(self) -> None:
        await self.check()
        self._poll_later()
