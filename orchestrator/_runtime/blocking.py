"""`asyncio.run`, except that a tool that is stuck can't keep the result from coming back."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from earmark.agents._shield import GRACE_S
from earmark.agents._threads import DaemonThreads

T = TypeVar("T")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    runner.get_loop().set_default_executor(DaemonThreads())
    try:
        return runner.run(work)
    finally:
        # Closing waits for every task that is left, however long it ignores its cancellation.
        (closing := threading.Thread(target=runner.close, name="earmark-closing", daemon=True)).start()
        closing.join(GRACE_S)
