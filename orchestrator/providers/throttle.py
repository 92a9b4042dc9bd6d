"""How fast one provider may be called, by all the runs of a runtime together."""

import asyncio
import time
from dataclasses import dataclass

from earmark.agents.errors import SetupError
from earmark.orchestrator.providers.failures import MAX_RETRY_AFTER_S


@dataclass(frozen=True, slots=True, kw_only=True)
class RateLimit:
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
    def __init__(self, limit: RateLimit) -> None:
        self._concurrent, self._gap_s = limit.concurrent, 60 / limit.per_minute if limit.per_minute else 0
        self._not_before = 0.0
        self.rest()

    def rest(self) -> None:
        """Let go of the event loop, since the next call may come on another. The pace is remembered."""
        self._slots = asyncio.Semaphore(self._concurrent) if self._concurrent else None
        self._queue = asyncio.Lock()

    async def enter(self) -> None:
        if self._slots:
            await self._slots.acquire()
        if not self._gap_s and self._not_before < time.monotonic():
            return
        try:
            async with self._queue:
                while (wait_s := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                self._not_before = time.monotonic() + self._gap_s
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        if self._slots:
            self._slots.release()

    def back_off(self, seconds: float) -> None:
        """After one 429, everyone waits."""
        self._not_before = max(self._not_before, time.monotonic() + min(seconds, MAX_RETRY_AFTER_S))
