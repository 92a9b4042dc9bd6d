"""Steering a run from outside the task that runs it."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

import anyio

from earmark.agents._shield import to_completion
from earmark.guards import Refusal
from earmark.orchestrator._runtime.state.branch import BranchState
from earmark.orchestrator._runtime.state.lifetime import CANCELLED
from earmark.orchestrator._store.requests import ControlRequest

T = TypeVar("T")

INTERRUPTED = Refusal("interrupted", "The run's process shut down; resume the run to go on.")


class RunControl:
    """What is asked before the run has started is done as soon as it has."""

    def __init__(self, only: Collection[str] = ("cancel", "stop", "top_up")) -> None:
        """`only` are the kinds of stored request that it grants."""
        self._only = only
        self._root: BranchState | None = None
        self._pending: list[Callable[[BranchState], object]] = []
        self._granted: set[str] = set()

    def attach(self, root: BranchState) -> None:
        self._root = root
        while self._pending:
            self._pending.pop(0)(root)

    def cancel(self) -> None:
        self._do(lambda root: root.interrupt(CANCELLED))

    def stop(self) -> None:
        self._do(lambda root: root.run_state.ask_to_stop())

    def finish(self) -> None:
        """Start nothing more, and let the calls in flight finish."""
        self._do(lambda root: root.finish(CANCELLED, root.chain.limits.grace_s))

    def suspend(self) -> None:
        """Like `finish`, for a run that will be picked up again. Its tools may finish too, so as not to run twice."""

        def suspend(root: BranchState) -> None:
            if not root.stop_reason:  # one that was cancelled stays so
                root.run_state.suspend()
            root.finish(INTERRUPTED, root.chain.limits.grace_s, spares_tools=True)

        self._do(suspend)

    def grant(self, request: ControlRequest) -> None:
        """Do, once, what was asked through the store. A decision is found there by the agent that needs it."""
        if request.id in self._granted or request.kind not in self._only:
            return
        self._granted.add(request.id)
        if request.kind == "cancel":
            self.cancel()
        elif request.kind == "stop":
            self.stop()
        elif request.kind == "top_up":
            self._do(lambda root: root.raise_cap(request.amount))

    async def finishing(self, run: Coroutine[Any, Any, T]) -> T:
        """Await the run. If this is cancelled, its calls in flight finish first."""
        task = asyncio.create_task(run)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.finish()
            await self.wait_for(task)
            raise

    async def wait_for(self, task: "asyncio.Task[Any]") -> None:
        """Wait until the run's task has ended."""
        await wait_until_ended([task], [self])

    def _do(self, action: Callable[[BranchState], object]) -> None:
        if self._root:
            action(self._root)
        else:
            self._pending.append(action)


async def wait_until_ended(tasks: Collection["asyncio.Task[Any]"], controls: Collection[RunControl]) -> None:
    """Being cancelled meanwhile ends the runs' calls at once."""
    try:
        with anyio.CancelScope(shield=True):
            await asyncio.wait(tasks)
    except asyncio.CancelledError:
        for control in controls:
            control.cancel()
        await to_completion(asyncio.wait(tasks))
        raise
