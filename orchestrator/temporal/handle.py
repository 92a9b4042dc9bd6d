"""A run on Temporal, from any process that can reach it and its store."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from earmark.agents.approval import Approval, Approve, Deny
from earmark.agents.errors import RunNotPermitted, SetupError
from earmark.agents.result import OutputT
from earmark.guards import Refusal
from earmark.guards.amounts import Amount
from earmark.orchestrator.policy import Shortfall
from earmark.orchestrator.runtime import lifecycle
from earmark.orchestrator.runtime.result import Result
from earmark.orchestrator.runtime.resume.journal import Journal
from earmark.orchestrator.runtime.runtime import Runtime
from earmark.orchestrator.runtime.state.run import RunState
from earmark.orchestrator.runtime.workflow import Workflow
from earmark.orchestrator.store import journal, runs, tenants
from earmark.orchestrator.store.database import Database
from earmark.orchestrator.store.store import Store
from earmark.orchestrator.temporal import rules

T = TypeVar("T")


class RunHandle(Generic[OutputT]):
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        workflow: Workflow[OutputT],
        names: tuple[str, str],
        execution: WorkflowHandle[Any, Any] | None,
    ) -> None:
        """A run that had already finished has no execution."""
        self._runtime, self._store, self._workflow, self._execution = runtime, store, workflow, execution
        self.run_id, self._tenant = names

    async def result(self) -> Result[OutputT]:
        """Wait for the end. As in one process, this raises only if the run could not start."""
        refusal = await self._execution.result() if self._execution else None
        claim, cap = await self._standing()
        if refusal:
            raise SetupError(refusal[1]) if refusal[0] == "setup_error" else RunNotPermitted(Refusal(*refusal))
        past = await self._store._backend.read(lambda db, _: journal.load(db, self.run_id, self._tenant))
        settings = self._runtime._settings(cap, {"run_id": self.run_id, "tenant": self._tenant or None})
        run = RunState.stored(settings, Journal(self._store, claim, past), cap)
        return lifecycle.recorded_result(run, self._workflow.synthesizer)

    async def cancel(self) -> None:
        """End the calls in flight and spend no more. `result()` then has what was found."""
        await self._signal("cancel")

    async def waiting(self) -> list[Approval | Shortfall]:
        """The tool calls that wait for `decide`, and the agents that wait for `top_up`."""
        needs = await self._apply(lambda db, _: rules.needs(db, self.run_id, self._tenant))
        return TypeAdapter(list[Approval | Shortfall]).validate_python(needs.values())

    async def decide(self, approval_id: str, decision: Approve | Deny) -> None:
        """The decision goes into the store, since it may hold arguments. Temporal is told only that there is one."""
        needs = await self._apply(lambda db, _: rules.needs(db, self.run_id, self._tenant))
        stored_ids = (key for key, need in needs.items() if "id" in need and approval_id in (key, need["id"]))
        if not (stored_id := next(stored_ids, None)):
            raise SetupError(f"No tool call of {self.run_id} is waiting under the id {approval_id!r}; see waiting().")
        said = (
            {"reason": decision.reason} if isinstance(decision, Deny) else {"arguments": dict(decision.arguments or {})}
        )
        await self._apply(lambda db, _: rules.record_decision(db, self.run_id, self._tenant, stored_id, said))
        await self._signal("decided", needs[stored_id]["agent"].partition("/")[0])

    async def top_up(self, usd: Amount) -> None:
        """Raise the run's cap. Agents that wait for money share it; otherwise it funds queued tasks, or synthesis."""
        amount, once, (claim, _) = tenants.stored(usd, "top-up"), secrets.token_hex(8), await self._standing()
        if refusal := await self._apply(partial(runs.grow, claim=claim, amount=amount, once=once)):
            raise SetupError(f"{self.run_id} has ended.") if refusal is runs.LOST else RunNotPermitted(refusal)
        await self._signal("top_up", once, amount)

    async def _signal(self, name: str, *arguments: object) -> None:
        try:
            if self._execution:
                await self._execution.signal(name, args=arguments)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:  # it has just ended
                raise

    async def _standing(self) -> tuple[runs.Claim, int | None]:
        if standing := await self._apply(lambda db, _: rules.standing(db, self.run_id, self._tenant)):
            return standing
        raise SetupError(
            f"There is no run {self.run_id!r} {f'of {self._tenant}' if self._tenant else 'without a tenant'}."
        )

    async def _apply(self, rule: Callable[[Database, float], T]) -> T:
        return await self._store._backend.apply(rule, self._tenant, self.run_id)
