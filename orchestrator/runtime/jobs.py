"""Runs that go on without a reader, and that are picked up again whenever they can go on."""

import asyncio
import secrets
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from earmark.agents.errors import RunNotPermitted, SetupError
from earmark.agents.result import OutputT
from earmark.guards import Refusal
from earmark.guards.amounts import Amount
from earmark.orchestrator import events
from earmark.orchestrator.budget.envelope import Envelope
from earmark.orchestrator.ledger.rows import check_name
from earmark.orchestrator.runtime.control import RunControl
from earmark.orchestrator.runtime.handle import RunHandle, no_such_run
from earmark.orchestrator.runtime.inbox import POLL_S
from earmark.orchestrator.runtime.launcher import Launcher, RunSpec, Work, agents_of
from earmark.orchestrator.runtime.log import logger
from earmark.orchestrator.runtime.options import EnvelopeOptions, WorkOptions
from earmark.orchestrator.runtime.result import Result
from earmark.orchestrator.runtime.resume import fingerprint
from earmark.orchestrator.runtime.resume import spec as stored_spec
from earmark.orchestrator.runtime.state.lifetime import now
from earmark.orchestrator.store import runs, steering
from earmark.orchestrator.store.database import Database, StoreError, StoreUnavailable
from earmark.orchestrator.store.requests import Request
from earmark.orchestrator.store.store import Store

Key: TypeAlias = tuple[str, str]
"""A run's id and its tenant."""

_JOB = "job "
_RETRY_S = 60
"""How long a job that could not be picked up is left alone."""


class _Known(NamedTuple):
    """The code that a job needs, which its store can't keep."""

    work: Work[Any]
    options: WorkOptions


class _Running(NamedTuple):
    task: "asyncio.Task[Result[Any]]"
    control: RunControl
    digest: str
    """Of its task."""


class Jobs:
    """Those of one runtime on one event loop."""

    def __init__(self, launcher: Launcher, store: Store) -> None:
        self._launcher, self._store, self._backend = launcher, store, store._backend
        self._running: dict[Key, _Running] = {}
        self._waiting: dict[Key, _Known] = {}
        """Those that were submitted here, and have not ended for good."""
        self._by_runner: dict[str, _Known] = {}
        self._by_feature: dict[str, _Known] = {}
        self._retry_at: dict[Key, float] = {}
        self._watching: asyncio.Task[None] | None = None
        self._entered, self._is_closing = 0, False

    def enter(self) -> None:
        self._entered += 1
        self._watch()

    async def leave(self) -> None:
        """The last to leave suspends the jobs, and waits for their calls and tools in flight."""
        self._entered = max(0, self._entered - 1)
        if self._entered:
            return
        self._is_closing, self._by_runner, self._by_feature = True, {}, {}
        try:
            if watching := self._watching:
                self._watching = None
                watching.cancel()
                await asyncio.wait([watching])
            if running := list(self._running.values()):
                for job in running:
                    job.control.suspend()
                await asyncio.gather(*(job.control.wait_for(job.task) for job in running))
        finally:
            self._is_closing = False

    async def submit(self, spec: RunSpec[OutputT]) -> RunHandle[OutputT]:
        """Submitting a job that is running here again only gives another handle on it."""
        run_id, tenant = spec.options.get("run_id") or f"run_{secrets.token_hex(8)}", spec.options.get("tenant")
        running = self._running.get((run_id, tenant or ""))
        if not (running and running.digest == fingerprint.of_messages(spec.messages)):
            if running:
                raise RunNotPermitted(Refusal("run_in_use", f"The run {run_id} is under way; use another run id."))
            task, begun = self._start(spec.with_options(run_id=run_id))
            await asyncio.wait(list[asyncio.Future[Any]]([task, begun]), return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            else:  # writes land in order, so the task is now stored, and a crash can no longer lose the job
                with suppress(StoreUnavailable):
                    await self._backend.apply(lambda db, _: None, tenant or "", run_id)
            return self._handle(run_id, tenant, spec.work, task)
        return self._handle(run_id, tenant, spec.work)

    async def attach(self, run_id: str, tenant: str | None, work: Work[OutputT] | None) -> RunHandle[OutputT]:
        key = _key(run_id, tenant)
        await self._backend.check_exists()
        if not (standing := await self._backend.apply(lambda db, _: steering.standing(db, *key))):
            raise no_such_run(run_id, tenant)
        known = self._known(key, standing.runner or "", standing.feature)
        return self._handle(run_id, tenant, work or (known.work if known else None))

    async def resume(
        self,
        work: Work[OutputT],
        run_id: str,
        tenant: str | None,
        envelope: Envelope | Amount | None,
        options: WorkOptions,
    ) -> RunHandle[OutputT]:
        key = _key(run_id, tenant)
        await self._backend.check_exists()
        spec = await self._stored_spec(key, _Known(work, options))
        return await self.submit(spec if envelope is None else replace(spec, envelope=Envelope.of(envelope)))

    async def pick_up(self, work: Work[OutputT], feature: str | None, options: WorkOptions) -> list[RunHandle[OutputT]]:
        self._launcher.settings(0, cast(EnvelopeOptions, options))  # a wrong option shows now
        if feature is None:
            self._by_runner[_runner(work)] = _Known(work, options)
        else:
            self._by_feature[check_name(feature, "feature")] = _Known(work, options)
        async with self._store:
            await self._backend.serve("runtime")
            await self._backend.apply(self._backend.lease.sweep)
            started = await self._start_ready()
        self._watch()
        return [self._handle(run, tenant or None, work, task) for (run, tenant), task in started.items()]

    def _start(self, spec: RunSpec[Any]) -> tuple["asyncio.Task[Result[Any]]", "asyncio.Future[None]"]:
        """Returns its task, and what is set once it is past the checks that raise."""
        options: Any = dict(spec.options)
        key, control = (options.pop("run_id"), options.pop("tenant", None) or ""), RunControl()
        begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def hear(event: events.Event) -> None:
            if not begun.done() and isinstance(event, events.Spawned):
                begun.set_result(None)

        def ended(task: "asyncio.Task[Result[Any]]") -> None:
            del self._running[key]
            if not (task.cancelled() or task.exception()) and task.result().status == "waiting":
                self._watch()
            else:
                self._waiting.pop(key, None)

        task = asyncio.create_task(self._launcher.run(spec.heard_by(hear), control, runner=_runner(spec.work)))
        task.add_done_callback(ended)
        self._running[key] = _Running(task, control, fingerprint.of_messages(spec.messages))
        self._waiting[key] = _Known(spec.work, options)
        return task, begun

    async def _stored_spec(self, key: Key, known: _Known) -> RunSpec[Any]:
        def read(db: Database, _: float) -> tuple[steering.Standing, Any, stored_spec.Terms] | None:
            standing = steering.standing(db, *key)
            return standing and (standing, *stored_spec.read(db, *key, standing))

        if not (found := await self._backend.apply(read, key[1], key[0])):
            raise no_such_run(*key)
        standing, messages, terms = found
        if standing.is_pruned:
            raise RunNotPermitted(runs.pruned(key[0]))
        if not messages:
            raise SetupError(f"The store has no task for {key[0]}; give it again, with runtime.run(..., run_id=...).")
        names = {"run_id": key[0], "tenant": key[1] or None, "feature": standing.feature or None}
        options: Any = terms.options | known.options | names
        return RunSpec(known.work, messages, terms.as_envelope(), options)

    def _known(self, key: Key, runner: str, feature: str) -> _Known | None:
        if not runner.startswith(_JOB):
            return None
        return self._waiting.get(key) or self._by_feature.get(feature) or self._by_runner.get(runner)

    async def _start_ready(self) -> dict[Key, "asyncio.Task[Result[Any]]"]:
        """Another process may start the same job at the same moment. The store admits only one."""
        started, self._retry_at = {}, {key: at for key, at in self._retry_at.items() if at > now()}
        for run, tenant, runner, feature in await self._backend.apply(lambda db, _: steering.ready(db)):
            key = run, tenant
            if key in self._retry_at or key in self._running or not (known := self._known(key, runner, feature)):
                continue
            try:
                spec = await self._stored_spec(key, known)
            except (SetupError, RunNotPermitted) as error:
                self._failed(key, error)
                continue
            if not (key in self._running or self._is_closing):
                started[key] = task = self._start(spec)[0]
                task.add_done_callback(partial(self._picked_up_ended, key))
        return started

    def _picked_up_ended(self, key: Key, task: "asyncio.Task[Result[Any]]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self._failed(key, error)

    def _failed(self, key: Key, error: BaseException) -> None:
        if (reason := getattr(error, "reason", type(error).__name__)) != "run_in_use":
            self._retry_at[key] = now() + _RETRY_S
            logger.warning("The job %s could not be picked up (%s).", key[0], reason)

    def _watch(self) -> None:
        """While the application has the runtime open."""
        if self._entered and not self._watching and (self._waiting or self._by_runner or self._by_feature):
            self._watching = asyncio.create_task(self._keep_picking_up(), context=Context())

    async def _keep_picking_up(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            with suppress(StoreUnavailable, StoreError):
                await self._start_ready()

    def _handle(
        self,
        run_id: str,
        tenant: str | None,
        work: Work[OutputT] | None,
        task: "asyncio.Task[Result[Any]] | None" = None,
    ) -> RunHandle[OutputT]:
        answerer = None if work is None else agents_of(work)[-1]
        return RunHandle(self._store, run_id, tenant, answerer, _LocalExecution(self, (run_id, tenant or ""), task))


class _LocalExecution:
    def __init__(self, jobs: Jobs, key: Key, task: "asyncio.Task[Result[Any]] | None") -> None:
        self._jobs, self._key, self._task = jobs, key, task
        self._loop = asyncio.get_running_loop()

    async def result(self) -> Result[Any] | None:
        if self._loop is not asyncio.get_running_loop():
            return None
        if self._key in self._jobs._waiting and self._key not in self._jobs._running:
            await self._jobs._start_ready()
        if running := self._jobs._running.get(self._key):
            self._task = running.task
        elif not (self._task and self._task.done() and _has_ended_for_good(self._task)):
            return None
        await asyncio.wait([self._task])
        if self._task.cancelled() or getattr(self._task.exception(), "reason", None) == "run_in_use":
            return None
        return self._task.result()

    async def notify(self, request: Request) -> None:
        jobs = self._jobs
        if self._loop is not asyncio.get_running_loop():
            return
        if self._key not in jobs._running:
            jobs._retry_at.pop(self._key, None)
            await jobs._start_ready()
        await jobs._launcher.inbox.check()


def _has_ended_for_good(task: "asyncio.Task[Result[Any]]") -> bool:
    return not task.cancelled() and (task.exception() is not None or task.result().status == "complete")


def _runner(work: Work[Any]) -> str:
    return _JOB + ",".join(agent.name for agent in agents_of(work))


def _key(run_id: str, tenant: str | None) -> Key:
    return check_name(run_id, "run_id"), "" if tenant is None else check_name(tenant, "tenant")
