"""A workflow on Temporal: submitting its runs, and working on them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from datetime import timedelta
from decimal import Decimal
from typing import Any, Generic, Self, Unpack

from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.worker import Worker
from typing_extensions import TypedDict

from earmark.agents.errors import SetupError
from earmark.agents.messages import Attachment, Message
from earmark.agents.result import OutputT
from earmark.agents.saving import to_saved
from earmark.agents.shield import to_completion
from earmark.guards import Limits
from earmark.guards.amounts import Amount
from earmark.orchestrator.budget.envelope import Envelope
from earmark.orchestrator.ledger.rows import ROOT
from earmark.orchestrator.runtime import lifecycle
from earmark.orchestrator.runtime.opening import opening_messages
from earmark.orchestrator.runtime.result import Result
from earmark.orchestrator.runtime.resume import fingerprint
from earmark.orchestrator.runtime.resume.admission import run_request
from earmark.orchestrator.runtime.runtime import Runtime
from earmark.orchestrator.runtime.workflow import Workflow
from earmark.orchestrator.store import leases
from earmark.orchestrator.temporal import coordinator
from earmark.orchestrator.temporal.activities import Activities
from earmark.orchestrator.temporal.handle import RunHandle
from earmark.orchestrator.temporal.payloads import GOAL, HOLD_S, Order, control_queue, holder_of, pack


class SubmitOptions(TypedDict, total=False):
    """As for `Runtime.run`. Guards, observers, policies and `deps` are code, and belong to the workers."""

    tenant: str | None
    feature: str | None
    run_id: str | None
    deadline_s: float | None
    patient: bool
    limits: Limits | None
    history: Sequence[Message]
    attachments: Sequence[Attachment]


class Cluster(Generic[OutputT]):
    """Use it with `async with`. Those who submit and those who work make it with the same workflow and store.

    Args:
        temporal: A server's address, or your own client for TLS, a namespace or an API key.
        queue: The task queue. By default it follows from the names of the workflow's roles.
        heartbeat_s: How long a worker process may be silent before its agents move to another.
    """

    def __init__(
        self,
        temporal: str | Client,
        runtime: Runtime,
        workflow: Workflow[OutputT],
        *,
        queue: str | None = None,
        heartbeat_s: float = 30,
    ) -> None:
        if runtime.store is None:
            raise SetupError("Temporal's workers share a ledger; give the Runtime a store, like postgresql://host/db.")
        if not isinstance(workflow, Workflow):
            raise SetupError("Temporal spreads the roles of a Workflow; run a single agent with runtime.run.")
        self._temporal, self._runtime, self._store, self._workflow = temporal, runtime, runtime.store, workflow
        self.queue = queue or f"earmark-{fingerprint.digest(*(role.name for role in workflow.agents))[:8]}"
        self._heartbeat_s = heartbeat_s

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._runtime)
            await self._store._backend.serve("runtime")
            try:
                self._client = (
                    await Client.connect(self._temporal) if isinstance(self._temporal, str) else self._temporal
                )
            except (RuntimeError, ValueError):
                raise SetupError(f"Temporal can't be reached at {self._temporal}; give its host:port.") from None
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @asynccontextmanager
    async def worker(self, *, slots: int = 64, deps: Any = None, drain_s: float = 120) -> AsyncIterator[None]:
        """Run up to `slots` agents at once. On leaving, calls in flight get `drain_s` to finish, and agents move on."""
        routes = self._runtime._settings(0, {}).routes
        for role in self._workflow.agents:  # a missing key shows now, and no heartbeat waits for an SDK to load
            routes[role.model]
        coordinator.FUNDING_POLICIES[self.queue] = self._workflow.funding
        activities = Activities(self._runtime, self._store, self._workflow, deps)
        agents = Worker(
            self._client,
            task_queue=self.queue,
            activities=activities.roles,
            max_concurrent_activities=slots,
            graceful_shutdown_timeout=timedelta(seconds=drain_s),
            max_heartbeat_throttle_interval=timedelta(seconds=1),  # a cancellation arrives with a heartbeat's answer
        )
        bookkeeping = Worker(
            self._client,
            task_queue=control_queue(self.queue),
            workflows=[coordinator.Coordinator],
            activities=activities.bookkeeping,
            graceful_shutdown_timeout=timedelta(seconds=10),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        )
        async with bookkeeping, agents:
            yield

    async def has_workers(self) -> bool:
        """Whether a worker has polled this queue for runs lately. Without one, a submitted run waits for the first."""
        queue = TaskQueue(name=control_queue(self.queue))
        asking = DescribeTaskQueueRequest(namespace=self._client.namespace, task_queue=queue)
        return bool((await self._client.workflow_service.describe_task_queue(asking)).pollers)

    async def run(self, task: str, envelope: Envelope | Amount, **options: Unpack[SubmitOptions]) -> Result[OutputT]:
        return await (await self.submit(task, envelope, **options)).result()

    async def submit(
        self, task: str, envelope: Envelope | Amount, **options: Unpack[SubmitOptions]
    ) -> RunHandle[OutputT]:
        """Hold the envelope against the tenant, and hand the run to Temporal. It then goes on without this process."""
        if unknown := options.keys() - SubmitOptions.__optional_keys__:
            raise SetupError(f"A submitted run has no option {unknown.pop()!r}; give it to the workers' Runtime.")
        given: Any = dict(options)
        messages = opening_messages(task, given.pop("history", ()), given.pop("attachments", ()))
        envelope = Envelope.of(envelope)
        run, store = self._runtime._settings(envelope.cap, given), self._store
        mark = fingerprint.of_run(self._workflow.agents, messages)
        application = run_request(run.id, run.tenant, run.feature, envelope, mark)
        await store._backend.apply(lambda db, now: leases.grant(db, holder_of(application), now + HOLD_S))
        admission, journal = await lifecycle.admit_run(store, run, application, holder_of(application))
        if admission.finished:
            return RunHandle(self._runtime, store, self._workflow, application.claim[:2], None)
        limits = (options.get("limits") or Limits()).model_dump(mode="json", exclude_unset=True)
        parts = {name: str(part) if isinstance(part, Decimal) else part for name, part in asdict(envelope).items()}
        timing = (options.get("deadline_s"), self._heartbeat_s)
        order = Order(application, self.queue, parts, limits, *timing, admission.cap, admission.extra, run.patient)
        try:
            journal.write(entries=[journal.entry(ROOT, GOAL, [to_saved(message) for message in messages])])
            await store._backend.apply(lambda db, _: None, application.claim.tenant, application.claim.run)
            execution = await self._client.start_workflow(
                coordinator.NAME,
                pack(order),
                id=_workflow_id(*application.claim[:2]),
                task_queue=control_queue(self.queue),
            )
        except BaseException:
            await to_completion(journal.release(None))
            raise
        return RunHandle(self._runtime, store, self._workflow, application.claim[:2], execution)

    def attach(self, run_id: str, *, tenant: str | None = None) -> RunHandle[OutputT]:
        """A run that was submitted earlier, or by another process."""
        names = run_id, tenant or ""
        return RunHandle(
            self._runtime, self._store, self._workflow, names, self._client.get_workflow_handle(_workflow_id(*names))
        )


def _workflow_id(run: str, tenant: str) -> str:
    return f"earmark/{tenant.replace('%', '%25').replace('/', '%2F')}/{run}"
