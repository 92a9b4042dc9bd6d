"""Runs that go on without a reader, and that are picked up again whenever they can go on."""

import asyncio
import secrets
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from earmark.agents._errors import RunNotPermitted, SetupError
from earmark.agents._result import OutputT
from earmark.guards import Refusal
from earmark.guards._amounts import Amount
from earmark.orchestrator import events
from earmark.orchestrator._budget.envelope import Envelope
from earmark.orchestrator._ledger.rows import check_name
from earmark.orchestrator._runtime.control import RunControl, wait_until_ended
from earmark.orchestrator._runtime.handle import RunHandle, no_such_run
from earmark.orchestrator._runtime.inbox import POLL_S
from earmark.orchestrator._runtime.launcher import Launcher, RunSpec, Work, agents_of
from earmark.orchestrator._runtime.local_execution import JobTask, LocalExecution, was_ended_from_outside
from earmark.orchestrator._runtime.log import logger
from earmark.orchestrator._runtime.options import EnvelopeOptions, WorkOptions
from earmark.orchestrator._runtime.resume import fingerprint
from earmark.orchestrator._runtime.resume import spec as stored_spec
from earmark.orchestrator._runtime.state.lifetime import now
from earmark.orchestrator._store import runs, steering
from earmark.orchestrator._store.database import Database, StoreError, StoreUnavailable
from earmark.orchestrator._store.store import Store

Key: TypeAlias = tuple[str, str]
"""A run's id and its tenant."""


_JOB = "job "
_RETRY_S = 60
"""How long a job that could not be picked up is left alone, and how often those that ended elsewhere are forgotten."""


class _Code(NamedTuple):
    """The code that a job needs, which its store can't keep."""

    work: Work[Any]
    options: WorkOptions


class _Running(NamedTuple):
    task: JobTask
    begun: "asyncio.Future[None]"
    """Set once it is past the checks that raise."""
    control: RunControl
    code: _Code
    digest: str
    """Of its task."""


class Jobs:
    """Those of one runtime on one event loop."""

    def __init__(self, launcher: Launcher, store: Store) -> None:
        self._launcher, self._store, self._backend = launcher, store, store._backend
        self._running: dict[Key, _Running] = {}
        self._set_aside: dict[Key, _Code] = {}
        """Those that last ran here, and are meant to go on."""
        self._by_runner: dict[str, _Code] = {}
        self._by_feature: dict[str, _Code] = {}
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
        tasks: list[asyncio.Task[Any]] = [job.task for job in self._running.values()]
        if watching := self._watching:
            self._watching = None
            watching.cancel()
            tasks.append(watching)
        for control in (controls := [job.control for job in self._running.values()]):
            control.suspend()
        try:
            if tasks:
                await wait_until_ended(tasks, controls)
        finally:
            self._is_closing = False

    async def submit(self, spec: RunSpec[OutputT]) -> RunHandle[OutputT]:
        """Submitting a job that is running here again only gives another handle on it."""
        run_id = spec.options.get("run_id")
        key = _key(f"run_{secrets.token_hex(8)}" if run_id is None else run_id, spec.options.get("tenant"))
        if not (job := self._running.get(key)):
            if self._is_closing and not self._entered:
                raise RunNotPermitted(Refusal("interrupted", "The runtime is closing; submit the job to another."))
            job = self._start(key, spec.with_options(run_id=key[0]))
        elif job.digest != fingerprint.of_messages(spec.messages):
            raise RunNotPermitted(Refusal(runs.IN_USE, f"The run {key[0]} is under way; use another run id."))
        await asyncio.wait(list[asyncio.Future[Any]]([job.task, job.begun]), return_when=asyncio.FIRST_COMPLETED)
        if job.task.done():
            if not was_ended_from_outside(job.task):
                job.task.result()
        else:  # writes land in order, so the task is now stored, and a crash can no longer lose the job
            with suppress(StoreUnavailable):
                await self._backend.apply(lambda db, _: None, key[1], key[0])
        return self._handle(key, spec.work, job.task)

    async def attach(self, run_id: str, tenant: str | None, work: Work[OutputT] | None) -> RunHandle[OutputT]:
        key = _key(run_id, tenant)
        await self._backend.check_exists()
        if not (standing := await self._standing(key)):
            raise no_such_run(run_id, tenant)
        code = self._code_for(key, standing.runner, standing.feature)
        return self._handle(key, work or (code.work if code else None))

    async def resume(
        self,
        work: Work[OutputT],
        run_id: str,
        tenant: str | None,
        envelope: Envelope | Amount | None,
        options: WorkOptions,
    ) -> RunHandle[OutputT]:
        """A run that some process has already taken up, as one does after a decision, is only followed."""
        key = _key(run_id, tenant)
        await self._backend.check_exists()
        spec = await self._stored_spec(key, _Code(work, options))
        if envelope is not None:
            if key in self._running:
                raise RunNotPermitted(
                    Refusal(runs.IN_USE, f"The run {key[0]} is under way; use top_up for more money.")
                )
            return await self.submit(replace(spec, envelope=Envelope.of(envelope)))
        try:
            return await self.submit(spec)
        except RunNotPermitted as refused:
            if refused.reason != runs.IN_USE:
                raise
        return self._handle(key, work)

    async def pick_up(self, work: Work[OutputT], feature: str | None, options: WorkOptions) -> list[RunHandle[OutputT]]:
        self._launcher.settings(0, cast(EnvelopeOptions, options))  # a wrong option shows now
        if feature is None:
            if (other := self._by_runner.get(runner := _runner(work))) and _differ(other.work, work):
                raise SetupError(
                    f"Other work named {runner.removeprefix(_JOB)} is already picked up, so their jobs can't be told "
                    "apart; give each its own agents' names, or pass feature= here and to submit."
                )
            self._by_runner[runner] = _Code(work, options)
        else:
            self._by_feature[check_name(feature, "feature")] = _Code(work, options)
        async with self._store:
            await self._backend.serve("runtime")
            await self._backend.apply(self._backend.lease.sweep)
            started = await self._start_ready()
        self._watch()
        return [self._handle(key, work, task) for key, task in started.items()]

    async def _task_of(self, key: Key) -> JobTask | None:
        """The task that works on a job here. One that was set aside here is started again, if it can go on."""
        if key in self._set_aside:
            await self._start_if_ready(key)
        return job.task if (job := self._running.get(key)) else None

    async def _notify(self, key: Key) -> None:
        """Act now on what the store has been asked of a run."""
        self._retry_at.pop(key, None)
        with suppress(StoreUnavailable):  # the request is stored, and will be found
            await self._start_if_ready(key)
        await self._launcher.inbox.check_run(*key)

    def _start(self, key: Key, spec: RunSpec[Any], *, is_picked_up: bool = False) -> _Running:
        options: Any = {name: value for name, value in spec.options.items() if name not in ("run_id", "tenant")}
        control, code, status = RunControl(), _Code(spec.work, options), ""
        begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def hear(event: events.Event) -> None:
            nonlocal status
            if isinstance(event, events.RunEnded):
                status = event.status
            elif not begun.done() and isinstance(event, events.Spawned):
                begun.set_result(None)

        def ended(task: JobTask) -> None:
            del self._running[key]
            if task.cancelled():
                return
            if error := task.exception():  # the code that it had before still stands
                if is_picked_up and not was_ended_from_outside(task):
                    self._failed(key, error)
            elif status == "waiting" or (status == "interrupted" and not self._is_closing):
                self._set_aside[key] = code
                self._watch()
            else:
                self._set_aside.pop(key, None)

        run = self._launcher.run(spec.heard_by(hear), control, runner=_runner(spec.work), is_picked_up=is_picked_up)
        (task := asyncio.create_task(run)).add_done_callback(ended)
        job = self._running[key] = _Running(task, begun, control, code, fingerprint.of_messages(spec.messages))
        return job

    async def _standing(self, key: Key) -> steering.Standing | None:
        return await self._backend.apply(lambda db, _: steering.standing(db, *key))

    async def _stored_spec(self, key: Key, code: _Code) -> RunSpec[Any]:
        def read(db: Database, _: float) -> tuple[steering.Standing, Any, stored_spec.StoredOptions] | None:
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
        options: Any = terms.options | code.options | names
        return RunSpec(code.work, messages, terms.as_envelope(), options)

    def _code_for(self, key: Key, runner: str | None, feature: str) -> _Code | None:
        if not (runner and runner.startswith(_JOB)):
            return None
        own = job.code if (job := self._running.get(key)) else self._set_aside.get(key)
        return own or self._by_feature.get(feature) or self._by_runner.get(runner)

    async def _start_ready(self) -> dict[Key, JobTask]:
        started, self._retry_at = {}, {key: at for key, at in self._retry_at.items() if at > now()}
        for run, tenant, runner, feature in await self._backend.apply(lambda db, _: steering.ready(db)):
            if task := await self._take_up((run, tenant), runner, feature):
                started[run, tenant] = task
        return started

    async def _start_if_ready(self, key: Key) -> None:
        if key in self._running or not (standing := await self._standing(key)):
            return
        if standing.is_ready:
            await self._take_up(key, standing.runner, standing.feature)
        elif not (standing.is_owned or standing.status in runs.SET_ASIDE):
            self._set_aside.pop(key, None)

    async def _take_up(self, key: Key, runner: str | None, feature: str) -> JobTask | None:
        """Another process may start the same job at the same moment. The store admits only one."""
        if self._retry_at.get(key, 0) > now() or key in self._running:
            return None
        if not (code := self._code_for(key, runner, feature)):
            return None
        try:
            spec = await self._stored_spec(key, code)
        except StoreUnavailable:
            raise
        except Exception as error:  # one job that can't be read must not hold up the others
            self._failed(key, error)
            return None
        return None if key in self._running or self._is_closing else self._start(key, spec, is_picked_up=True).task

    def _failed(self, key: Key, error: BaseException) -> None:
        if (reason := getattr(error, "reason", type(error).__name__)) not in (runs.IN_USE, "store_unavailable"):
            self._retry_at[key] = now() + _RETRY_S
            logger.warning("The job %s could not be picked up (%s).", key[0], reason)

    def _watch(self) -> None:
        """While the application has the runtime open."""
        if self._entered and not self._watching and (self._set_aside or self._by_runner or self._by_feature):
            self._watching = asyncio.create_task(self._keep_picking_up(), context=Context())

    async def _keep_picking_up(self) -> None:
        forget_at = now() + _RETRY_S
        while True:
            await asyncio.sleep(POLL_S)
            with suppress(StoreUnavailable, StoreError):
                await self._start_ready()
                if now() >= forget_at:
                    await self._forget_ended()
                    forget_at = now() + _RETRY_S

    async def _forget_ended(self) -> None:
        asked = dict(self._set_aside)
        for key in asked.keys() - await self._backend.apply(lambda db, _: steering.unended(db)):
            if self._set_aside.get(key) is asked[key]:
                del self._set_aside[key]

    def _handle(self, key: Key, work: Work[OutputT] | None, task: JobTask | None = None) -> RunHandle[OutputT]:
        answerer = None if work is None else agents_of(work)[-1]
        execution = LocalExecution(task, partial(self._task_of, key), partial(self._notify, key))
        return RunHandle(self._store, key[0], key[1] or None, answerer, execution)


def _runner(work: Work[Any]) -> str:
    return _JOB + ",".join(agent.name for agent in agents_of(work))


def _differ(one: Work[Any], other: Work[Any]) -> bool:
    return fingerprint.of_run(agents_of(one), []) != fingerprint.of_run(agents_of(other), [])


def _key(run_id: str, tenant: str | None) -> Key:
    return check_name(run_id, "run_id"), "" if tenant is None else check_name(tenant, "tenant")
