"""An event loop that skips its waits, so that an hour of slow tools takes no time and cache entries still expire."""

import asyncio
import selectors
from unittest.mock import patch

LONG_WAIT_S = 10
THREAD_GRACE_S = 0.005


class SkippingSelector(selectors.DefaultSelector):
    """Client and server must share the loop: then no socket becomes ready while the loop has nothing to do."""

    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            return super().select()
        # A long wait may be a timeout around work in a thread, which gets a moment to finish.
        ready = super().select(THREAD_GRACE_S if timeout > LONG_WAIT_S else 0)
        if not ready:
            self.now += timeout
        return ready


def run(coroutine):
    """Like `asyncio.run`. Meanwhile `time.monotonic` is the virtual clock, as is the loop's own."""
    selector = SkippingSelector()
    with (
        patch("time.monotonic", lambda: selector.now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(coroutine)
