"""How fast one provider may be called, by all the runs of a runtime together."""

import asyncio
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from earmark.agents.errors import SetupError
from earmark.orchestrator.providers.failures import MAX_RETRY_AFTER_S


@dataclass(frozen=True, slots=True, kw_only=True)
class RateLimit:
    """How fast a provider may be called. What is left out is not limited."""

    concurrent: int | None = None
    """Requests in flight at once."""
    per_minute: float | None = None
    """Requests a minute. They are spaced evenly, since providers also enforce their limits over shorter spans."""

    def __post_init__(self) -> None:
        if (self.concurrent is not None and self.concurrent < 1) or not (
            self.per_minute is None or self.per_minute > 0
        ):
            raise SetupError("A rate limit needs concurrent of at least 1 and per_minute above 0.")


class Throttle:
    """Callers on any thread and any event loop share it."""

    def __init__(self, limit: RateLimit) -> None:
        self.is_limited = bool(limit.concurrent or limit.per_minute)
        self._concurrent, self._gap_s = limit.concurrent, 60 / limit.per_minute if limit.per_minute else 0
        self._next_turn = self._paused_until = 0.0
        self._by_process: dict[int, tuple[_Semaphore, _Semaphore]] = {}

    async def enter(self) -> None:
        if self._concurrent:
            await self._semaphores()[0].acquire()
        if not self._gap_s and self._paused_until < time.monotonic():
            return
        try:
            await (queue := self._semaphores()[1]).acquire()
            try:
                while (wait_s := max(self._next_turn, self._paused_until) - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                self._next_turn = time.monotonic() + self._gap_s
            finally:
                queue.release()
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        if self._concurrent:
            self._semaphores()[0].release()

    def back_off(self, seconds: float) -> None:
        """After one 429, everyone waits."""
        self._paused_until = max(self._paused_until, time.monotonic() + min(seconds, MAX_RETRY_AFTER_S))

    def _semaphores(self) -> "tuple[_Semaphore, _Semaphore]":
        """The requests in flight, and the queue. A forked child has its own, as its parent's are never released."""
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(
            pid, (_Semaphore(self._concurrent or 1), _Semaphore(1))
        )


class _Semaphore:
    """First come, first served. asyncio's and anyio's work on one event loop only."""

    def __init__(self, size: int) -> None:
        self._free, self._lock = size, threading.RLock()
        self._waiting: deque[Future[None]] = deque()

    async def acquire(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn := Future[None]())
        try:
            await asyncio.wrap_future(turn)
        except BaseException:
            if not turn.cancel():  # it was handed over just now
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            while self._waiting:
                if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._free += 1
