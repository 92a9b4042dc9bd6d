"""How long a branch may go on, and how the work under way on it is ended."""

import asyncio
from typing import Self

import anyio

from earmark.agents.errors import Stopped
from earmark.agents.timeouts import Timeout
from earmark.guards import Refusal

CANCELLED = Refusal("cancelled", "The run was cancelled.")


def now() -> float:
    """The event loop's time, in which all deadlines are given."""
    return asyncio.get_running_loop().time()


def has_passed(deadline: float | None) -> bool:
    """A timer may fire a clock tick early."""
    return deadline is not None and now() + 0.001 >= deadline


class Lifetime:
    def __init__(self, path: str, deadline: float | None) -> None:
        self.path, self.deadline = path, deadline
        self.stop_reason: Refusal | None = None
        """Why it takes no more calls."""
        self.tools_deadline: float | None = None
        """When its agent's tools and helpers must end, to leave time for a write-up."""
        self._under_way: list[Interruptible] = []
        self._open_holds = 0
        self._holds_closed: anyio.Event | None = None

    def end_by(self, deadline: float | None) -> None:
        """A deadline can only come closer."""
        if deadline is not None and (self.deadline is None or deadline < self.deadline):
            self.deadline = deadline

    def keep_for_write_up(self, seconds: float) -> None:
        if self.deadline is not None:
            self.tools_deadline = self.deadline - seconds

    @property
    def is_late(self) -> bool:
        return has_passed(self.deadline)

    def stop(self, why: Refusal) -> Refusal:
        """Refuse new calls, and let the work under way finish. The first reason stands, and is returned."""
        self.stop_reason = self.stop_reason or why
        return self.stop_reason

    def interrupt(self, why: Refusal) -> None:
        """Refuse new calls, and end the work under way."""
        self.stop(why)
        for block in self._under_way:
            block.at(0)

    def interruption(self) -> Refusal:
        """Why it can't go on, once it has been stopped or is late."""
        return self.stop_reason or Refusal(
            "deadline_exceeded", f"{self.path} ran out of time; raise the run's deadline."
        )

    @property
    def has_open_holds(self) -> bool:
        return self._open_holds > 0

    def hold_opened(self) -> None:
        self._open_holds += 1

    def hold_closed(self) -> None:
        self._open_holds -= 1
        if self._holds_closed and not self._open_holds:
            self._holds_closed.set()

    async def holds_closed(self) -> None:
        """Wait until each hold is settled and the observer has been told."""
        if self._open_holds:
            self._holds_closed = self._holds_closed or anyio.Event()
            await self._holds_closed.wait()


class Interrupted(Stopped):
    """The branch was interrupted, or its deadline passed, while this work was under way."""


class Interruptible(Timeout):
    """A block that ends when its branch does. It may be given an earlier limit, and then raises TimeoutError."""

    __slots__ = ("_lifetime",)

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime

    def __enter__(self) -> Self:
        lifetime = self._lifetime
        Timeout.__enter__(self)
        lifetime._under_way.append(self)
        if lifetime.deadline is not None:
            self.at(lifetime.deadline)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        lifetime = self._lifetime
        lifetime._under_way.remove(self)
        try:
            Timeout.__exit__(self, kind)
        except TimeoutError:
            if not (lifetime.stop_reason or lifetime.is_late):
                raise
            why = lifetime.interruption()
            raise Interrupted(why.code, why.message) from None
